"""Replies as each family writes them, cut into pieces in every way."""

import json
import random
from itertools import pairwise

import pytest

from skipstone.chat.formats import CALL_FORMATS, REASONING_FORMATS, THINK
from skipstone.chat.formats.base import Call
from skipstone.chat.formats.harmony import ANALYSIS, FINAL
from skipstone.chat.parser import ReplyFormat, ReplyParser
from skipstone.chat.reply_parts import Arguments, CallName, Content, Interruption, Reasoning

TOOLS = {
    "get_time": {},
    "get_tide": {
        "properties": {
            "port": {"type": "string"},
            "days": {"type": "integer"},
            "code": {"anyOf": [{"$ref": "#/$defs/Code"}, {"type": "null"}]},
        },
        "$defs": {"Code": {"type": "string"}},
    },
}
TIME, TIDE = Call("get_time", {}), Call("get_tide", {"port": "Hull", "days": 2})
ARGUMENTS = '{"port": "Hull", "days": 2}'
FAMILIES = {type(form).__name__: form for form in CALL_FORMATS.values()}

# For random replies: what these families write beside their markers.
MORE_WORDS = {
    "Gemma4": ["<|channel>", "thought", "<channel|>", "'"],
    "Harmony": ["assistant", "analysis", "final", " to=python", FINAL, ANALYSIS, "long " * 60],
}


def streamed_calls(parts):
    """Each call's name, its joined pieces and its `Call` or None. Checks the parts' order."""
    calls, name, text = [], None, ""
    for part in parts:
        assert (name is not None) == isinstance(part, Arguments | Call | Interruption), parts
        if isinstance(part, CallName):
            name, text = part.name, ""
        elif isinstance(part, Arguments):
            assert part.text
            text += part.text
        elif isinstance(part, Call):
            assert part == (name, json.loads(text))
            calls.append((name, text, part))
            name = None
        elif isinstance(part, Interruption):
            with pytest.raises(json.JSONDecodeError):
                json.loads(text)
            calls.append((name, text, None))
            name = None
    assert name is None
    return calls


def stream(shape, pieces, finish_reason="stop"):
    parser = ReplyParser(shape)
    parts = [part for piece in pieces for part in parser.push(piece)]
    parts += parser.push("", finish_reason)
    reasoning, content = (
        "".join(part.text for part in parts if isinstance(part, kind))
        for kind in (Reasoning, Content)
    )
    return reasoning, content, streamed_calls(parts)


def read(shape, pieces, finish_reason="stop"):
    """As `stream`, with only the calls that are whole."""
    reasoning, content, calls = stream(shape, pieces, finish_reason)
    return reasoning, content, [call for _, _, call in calls if call]


def cut(rng, whole):
    places = sorted(rng.choices(range(len(whole) + 1), k=rng.choice([1, 5, len(whole)])))
    return [whole[a:b] for a, b in pairwise([0, *places, len(whole)])]


def parse(text, name=None, finish_reason="stop", **fields):
    shape = ReplyFormat(call_format=CALL_FORMATS.get(name), schemas=TOOLS, **fields)
    assert stream(shape, list(text), finish_reason) == stream(shape, [text], finish_reason)
    return read(shape, [text], finish_reason)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "hermes",
            '<tool_call>\n{"name": "get_time"}\n</tool_call>\n'
            f'<tool_call>{{"arguments": {ARGUMENTS}, "name": "get_tide"}}</tool_call>\n',
        ),
        (
            "qwen3_xml",
            "<tool_call>\n<function=get_time>\n</function>\n</tool_call>\n<tool_call>"
            "<function=get_tide><parameter=port>\nHull\n</parameter><parameter=days>2</parameter>"
            "</function></tool_call>",
        ),
        (
            "llama3_json",
            '<|python_tag|>{"name": "get_time", "parameters": {}}; '
            f'{{"name": "get_tide", "arguments": {ARGUMENTS}}}',
        ),
        ("mistral", f"[TOOL_CALLS]get_time[ARGS]{{}}[TOOL_CALLS]get_tide[ARGS]{ARGUMENTS}"),
        (
            "mistral",
            '[TOOL_CALLS] [{"name": "get_time", "arguments": {}}, '
            f'{{"name": "get_tide", "arguments": {ARGUMENTS}, "id": "abcdefghi"}}]',
        ),
        ("glm4", f"get_time\n{{}}\nget_tide\n{ARGUMENTS}"),
        ("glm4", f"get_time \n{{}}<|assistant|>get_tide \n{ARGUMENTS}"),
        (
            "glm47",
            "<tool_call>get_time</tool_call><tool_call>get_tide\n<arg_key>port</arg_key>\n"
            "<arg_value>Hull</arg_value><arg_key>days</arg_key><arg_value>2</arg_value></tool_call>",
        ),
        (
            "gemma4",
            "<|tool_call>call:get_time{}<tool_call|>"
            '<|tool_call>call:get_tide{port:<|"|>Hull<|"|>,days:2}<tool_call|>',
        ),
    ],
)
def test_each_family_s_calls_are_read(name, text):
    assert parse(text, name) == ("", "", [TIME, TIDE])
    assert parse(text, name, one_call=True) == ("", "", [TIME])
    assert parse(f"<think>\nHm.\n</think>\n\n{text}", name, reasoning=THINK) == (
        ("Hm.", "", [TIME, TIDE])
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_a_format_reads_what_it_writes(family):
    form = FAMILIES[family]
    values = {"port": ' "12"\n\\ }é🦊', "code": "007", "days": -3, "x": [1.5, {"y": None}, True]}
    calls = [Call("get_tide", values), Call("get_tide", {"port": "12", "code": "true"}), TIME]
    if form.separator is None:
        calls = calls[:1]
    text = (form.separator or "").join(map(form.write, calls))
    assert read(ReplyFormat(call_format=form, schemas=TOOLS), list(text)) == ("", "", calls)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", "Use <tool_call> tags, as in a < b. "),
        ("hermes", '<tool_call>{"name": "get_tide", "arguments": {"days": NaN}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "get_tide", "port": "Hull"}</tool_call>'),
        ("hermes", '<tool_call>{"name": "get_tide", "arguments": {"a": "\\ud800"}}</tool_call>'),
        ("hermes", "<tool_call>" + "[" * 2000),
        ("gemma4", "<|tool_call>call:get_tide" + "{a:" * 500),
        ("llama3_json", '{"name": "Ada"}'),
        ("glm47", "Use <tool_call> tags."),
        ("glm4", "\nget_tide is a tool.\n{}"),
    ],
    ids=lambda value: value[:40],
)
def test_what_is_no_call_comes_out_unchanged(name, text):
    assert parse(text, name) == ("", text, [])


def test_a_closing_marker_inside_a_string_does_not_end_the_call():
    call = Call("get_tide", {"port": "</tool_call>"})
    text = f"Looking.\n{CALL_FORMATS['hermes'].write(call)} Done."
    assert parse(text, "hermes") == ("", "Looking. Done.", [call])


def test_glm4_s_turn_marker_comes_between_text_and_a_call_and_is_never_content():
    text = f"\nLooking.<|assistant|>get_tide \n{ARGUMENTS}"
    assert parse(text, "glm4") == ("", "\nLooking.", [TIDE])
    assert parse("One.<|assistant|>\nTwo.", "glm4") == ("", "One.\nTwo.", [])


@pytest.mark.parametrize(
    ("text", "opened", "expected"),
    [
        ("\n<think>\na\n\nb\n</think>\n\nc\n", False, ("a\n\nb", "c\n")),
        ("a</think>b</think>", True, ("a", "b</think>")),
        ("<think>a</think>b", True, ("a", "b")),
        ("<think>never closed </thi", False, ("never closed </thi", "")),
        ("\n Write <think>a</think>.", False, ("", "\n Write <think>a</think>.")),
        ("<thi", False, ("", "<thi")),
    ],
)
def test_reasoning_opens_a_reply_or_does_not_happen(text, opened, expected):
    assert parse(text, reasoning=THINK, starts_in_reasoning=opened) == (*expected, [])


def test_text_and_calls_come_out_before_the_reply_ends():
    parser = ReplyParser(ReplyFormat(THINK, call_format=CALL_FORMATS["hermes"], schemas=TOOLS))
    assert parser.push("<think>Hm</th") == [Reasoning("Hm")]
    assert parser.push("ink>So <") == [Content("So")]
    assert parser.push('tool_call>{"name": "get_tide", "arguments": ') == []
    assert parser.push('{"port":"Hu') == [CallName("get_tide"), Arguments('{"port": "Hu')]
    assert parser.push('ll","days":2') == [Arguments('ll", "days": ')]
    assert parser.push("}}") == [Arguments("2}"), TIDE]
    assert parser.push("</tool_call>") == []


@pytest.mark.parametrize("family", FAMILIES)
def test_the_cuts_between_pieces_change_nothing(family):
    form, rng = FAMILIES[family], random.Random(family)
    with_calls = 0
    for _ in range(300):
        markers = rng.choice(list(REASONING_FORMATS.values()))
        words = [*(markers or ()), form.opening, *form.markers, *'a \n;{}["\\<é']
        words += MORE_WORDS.get(family, [])
        words += [form.write(TIDE), form.write(TIME)] * 4
        chosen = rng.choices(words, k=rng.randrange(8))
        text = "".join(w[: rng.randrange(len(w) + 1)] if rng.random() < 0.2 else w for w in chosen)
        if markers and rng.random() < 0.3:
            text = markers.opening + text
        calls = form if rng.random() < 0.9 else None
        shape = ReplyFormat(markers, bool(markers) and rng.random() < 0.3, calls, TOOLS)
        ending = rng.choice(["stop", "length"])
        whole = stream(shape, [text], ending)
        assert stream(shape, cut(rng, text), ending) == whole, text
        assert stream(shape, list(text), ending) == whole, text
        with_calls += bool(whole[2])
    assert with_calls > 20
