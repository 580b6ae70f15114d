"""A call's arguments as they stream: whole, cut by a limit, malformed, or quoting markers."""

import json
import random

import pytest

from skipstone.chat import cursor
from skipstone.chat.formats import CALL_FORMATS, THINK
from skipstone.chat.formats.base import Call
from skipstone.chat.parser import ReplyFormat, ReplyParser
from skipstone.chat.reply_parts import Arguments, CallName
from skipstone.chat.tools import ToolSet
from tests.chat.test_parser import ARGUMENTS, FAMILIES, TIDE, TIME, TOOLS, cut, parse, stream

STRING = {"type": "string"}
TYPED = {
    "text": STRING,
    "note": {"type": ["string", "null"]},
    "either": {"type": ["string", "array"]},
    "edits": {"type": "array", "items": STRING},
    "count": {"type": "integer"},
}
SCHEMAS = TOOLS | {"edit": {"properties": TYPED}}
every_format = pytest.mark.parametrize("form", FAMILIES.values(), ids=FAMILIES)


def shape_of(form, **fields):
    return ReplyFormat(call_format=form, schemas=SCHEMAS, **fields)


def streamed(name, text, finish_reason="stop", **fields):
    """The content, and each call's name, joined pieces and whether it is whole."""
    shape = shape_of(CALL_FORMATS[name], **fields)
    _, content, calls = found = stream(shape, [text], finish_reason)
    assert stream(shape, list(text), finish_reason) == found
    return content, [(tool, pieces, call is not None) for tool, pieces, call in calls]


def random_text(rng, form):
    """Quotes every marker. An "x" follows each, as nothing that may follow a value starts so."""
    markers = [f"{marker}x" for marker in (form.opening, *form.markers, *THINK)]
    words = [*markers, *'ab \n\t"\\/{}[]<,:é🦊\x01', "\\u00e9", "12", "null"]
    return "".join(rng.choices(words, k=rng.randrange(8)))


def random_value(rng, form, depth=0):
    kind = rng.randrange(4 if depth < 3 else 2)
    if kind == 0:
        return random_text(rng, form)
    if kind == 1:
        return rng.choice([0, -12, 2.5, 1e-30, 10**30, True, False, None])
    items = [random_value(rng, form, depth + 1) for _ in range(rng.randrange(4))]
    return items if kind == 2 else {f"k{at}": item for at, item in enumerate(items)}


def random_call(rng, form):
    values = {"text": random_text(rng, form), "edits": [random_value(rng, form)], "count": 3}
    values["other"] = {"k": random_value(rng, form)}
    return Call("edit", dict(rng.sample(list(values.items()), rng.randrange(5))))


@every_format
def test_the_pieces_join_to_the_json_of_the_arguments(form):
    rng = random.Random(type(form).__name__)
    for _ in range(100):
        calls = [random_call(rng, form) for _ in range(rng.randint(1, 2))]
        text = "<think>Hm.</think>" + (form.separator or "").join(map(form.write, calls))
        expected = [("edit", json.dumps(c.arguments, ensure_ascii=False), c) for c in calls]
        assert stream(shape_of(form, reasoning=THINK), cut(rng, text)) == ("Hm.", "", expected)


def test_json_is_respelt_whatever_its_spaces_and_escapes():
    rng, form = random.Random(0), CALL_FORMATS["hermes"]
    for _ in range(200):
        call = random_call(rng, form)
        style = {"indent": rng.choice([None, 1]), "separators": (",", rng.choice([":", " : "]))}
        arguments = rng.choice([call.arguments, json.dumps(call.arguments, **style)])
        members = rng.sample([("name", "edit"), ("arguments", arguments), ("id", "a")], 3)
        text = f"<tool_call>{json.dumps(dict(members), **style)}</tool_call>"
        expected = [("edit", json.dumps(call.arguments, ensure_ascii=False), call)]
        assert stream(shape_of(form), cut(rng, text)) == ("", "", expected)


def longest_silence(form, text):
    """The most characters in a row, of those between the two "|", that give no piece."""
    parser = ReplyParser(shape_of(form))
    heard = [any(isinstance(part, Arguments) for part in parser.push(each)) for each in text]
    marks = "".join(".!"[each] for each in heard[text.index("|a") : text.index("a|")])
    return max(map(len, marks.split("!")))


@every_format
@pytest.mark.parametrize("key", ["text", "note", "either", "unlisted"])
@pytest.mark.parametrize("start", ["", "None of ", "12 ", '"', "[1] "])
def test_a_long_string_streams_as_it_is_written(form, key, start):
    text = form.write(Call("edit", {key: f"{start}|{'a b' * 20}a|"}))
    assert longest_silence(form, text) == 0


@every_format
def test_a_long_string_in_an_array_streams(form):
    text = form.write(Call("edit", {"edits": [{"new": f"{'b' * 200}|{'a' * 50}|"}]}))
    assert longest_silence(form, text) == 0


def test_arguments_that_are_given_as_a_string_stream():
    call = {"name": "edit", "arguments": json.dumps({"text": f"|{'a' * 50}|"})}
    assert longest_silence(CALL_FORMATS["hermes"], f"<tool_call>{json.dumps(call)}") == 0


@pytest.mark.parametrize(
    ("name", "head"),
    [
        ("hermes", '<tool_call>{"name": "get_tide", "arguments": {'),
        ("hermes", f'<tool_call>{{"arguments": {ARGUMENTS}, "name": "get_tide"'),
        ("hermes", '<tool_call>{"name": "get_tide", "arguments": "{'),
        ("llama3_json", '{"name": "get_tide", "parameters": {'),
        ("mistral", "[TOOL_CALLS]get_tide[ARGS]{"),
        ("glm4", "get_tide\n{"),
        ("qwen3_xml", "<tool_call>\n<function=get_tide>"),
        ("glm47", "<tool_call>get_tide<arg_key>"),
        ("gemma4", "<|tool_call>call:get_tide{"),
        ("openai", " to=functions.get_tide<|channel|>commentary json<|message|>{"),
    ],
)
def test_a_call_starts_once_it_has_a_name_and_its_arguments_open(name, head):
    parser = ReplyParser(shape_of(CALL_FORMATS[name]))
    assert parser.push(head[:-1]) == []
    assert parser.push(head[-1])[0] == CallName("get_tide")


@every_format
def test_a_call_that_a_limit_cuts_is_interrupted_and_is_never_content(form):
    text, outcomes = form.write(TIDE), []
    shape = shape_of(form, tool_set=ToolSet([], required=True))
    for end in range(len(text) + 1):
        _, content, calls = stream(shape, list(text[:end]), "length")
        assert content == ""
        assert all(name == "get_tide" and ARGUMENTS.startswith(each) for name, each, _ in calls)
        outcomes.append("whole" if calls and calls[0][2] else "cut" if calls else "absent")
        if calls or (end > 1 and not form.bare):
            assert stream(shape_of(form), [text[:end]], "length") == ("", "", calls)
    assert outcomes == sorted(outcomes)
    assert outcomes.count("cut") > 15
    assert outcomes[-1] == "whole"


@pytest.mark.parametrize(
    ("name", "text"),
    [("hermes", "a <"), ("llama3_json", '{"name": "Ad'), ("glm4", "get_tide"), ("mistral", "[")],
)
def test_text_that_a_limit_cuts_is_kept_if_nothing_marks_it_as_a_call(name, text):
    assert streamed(name, text, "length") == (text, [])


@pytest.mark.parametrize(
    ("name", "text", "pieces"),
    [
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": 1,}}</tool_call>', '{"a": 1, '),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": "\\x"}}', '{"a": "'),
        ("hermes", '<tool_call>{"name": "f", "arguments": {}, "name": "g"}', "{"),
        ("hermes", '<tool_call>{"name": "f", "arguments": {}, "arguments": {"a": 1}}', "{"),
        ("hermes", '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1} or so"}', '{"a": 1'),
        ("mistral", '[TOOL_CALLS]f[ARGS]{"a": "b', '{"a": "b'),
        ("qwen3_xml", "<tool_call><function=f><parameter=a>b</param", '{"a": "b'),
        ("glm47", "<tool_call>f<arg_key>a</arg_key>b</tool_call>", "{"),
        ("gemma4", "<|tool_call>call:f{a:b}<tool_call|>", '{"a": '),
        ("gemma4", '<|tool_call>call:f{a:<|"|><|tool_call>call:g{}', '{"a": "<|tool_call>call:g{}'),
    ],
)
def test_a_call_that_proves_malformed_is_interrupted_and_then_content(name, text, pieces):
    assert streamed(name, f"So: {text}") == (f"So: {text}", [("f", pieces, False)])
    assert streamed(name, f"{text}\n")[0] == f"{text}\n"


def test_whole_calls_stand_beside_what_is_malformed():
    time, bad = '{"name": "get_time"}', '{"name": "f", "arguments": {a}}'
    assert parse(f"<tool_call>{time}}}</tool_call>", "hermes") == ("", "}</tool_call>", [TIME])
    assert parse(f"[TOOL_CALLS][{time}, {bad}]", "mistral") == ("", f", {bad}]", [TIME])
    text = f"<tool_call>{bad}</tool_call>"
    assert parse(f"{text}\n<tool_call>{time}</tool_call>", "hermes") == ("", text, [TIME])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("mistral", '[TOOL_CALLS]f[ARGS]{"a": 1, "a": 2}'),
        ("gemma4", "<|tool_call>call:f{a:1,a:2}"),
        ("openai", '<|channel|>commentary to=functions.f<|message|>{"a": 1, "a": 2}'),
        ("glm47", "<tool_call>f" + "<arg_key>a</arg_key><arg_value>%d</arg_value>" * 2 % (1, 2)),
    ],
)
def test_the_last_value_of_a_repeated_key_counts(name, text):
    assert streamed(name, text) == ("", [("f", '{"a": 1, "a": 2}', True)])
    assert parse(text, name)[2] == [Call("f", {"a": 2})]


@every_format
@pytest.mark.parametrize("reason", ["stop", "length"])
def test_no_piece_of_a_later_call_comes_when_one_is_allowed(form, reason):
    text = (form.separator or "").join(map(form.write, [TIME, TIDE, TIDE]))
    text = text if reason == "stop" else text[: text.rindex("Hull")]
    found = stream(shape_of(form, one_call=True), list(text), reason)
    assert found == ("", "", [("get_time", "{}", TIME)])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("qwen3_xml", "a\n</parameter>\nb</tool_call>"),
        ("qwen3_xml", "</parameter>"),
        ("qwen3_xml", "\n</parameter>\n</function>\nends a call\n"),
        ("qwen3_xml", "12\n</parameter>"),
        ("glm47", "</arg_value></arg_value>"),
        ("glm47", "null</arg_value> <arg_value></tool_call>"),
        ("gemma4", '<|"|>'),
        ("gemma4", 'Q = "<|"|>", as in {a:<|"|>b<|"|>} or <|"|>, that is: a quote'),
    ],
)
@pytest.mark.parametrize("key", ["text", "unlisted"])
def test_a_closing_marker_is_part_of_a_value_unless_what_follows_fits(name, value, key):
    for arguments in ({key: value}, {key: value, "count": 1}, {"edits": [value, [value]]}):
        text = CALL_FORMATS[name].write(Call("edit", arguments))
        assert streamed(name, text) == ("", [("edit", json.dumps(arguments), True)])


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("text", "[1]", "[1]"),
        ("note", "None", None),
        ("note", "12", "12"),
        ("either", " [1.50]\n", [1.5]),
        ("either", "[1] and", "[1] and"),
        ("edits", "['a']", "['a']"),
        ("edits", '["</arg_value></tool_call>"]', ["</arg_value></tool_call>"]),
        ("count", "007", "007"),
        ("unlisted", "True", True),
        ("unlisted", '"a"', '"a"'),
        ("unlisted", "", ""),
    ],
)
def test_the_schema_types_a_bare_value(key, text, value):
    call = f"<tool_call>edit<arg_key>{key}</arg_key><arg_value>{text}</arg_value></tool_call>"
    assert streamed("glm47", call) == ("", [("edit", json.dumps({key: value}), True)])


@every_format
def test_text_that_has_been_read_is_not_copied_again(form, monkeypatch):
    """Each delta copies what the cursor holds, so their sum is the work that could be quadratic."""
    held, feed = [], cursor.Cursor.feed

    def counting(self, text):
        feed(self, text)
        held.append(len(self._text))

    monkeypatch.setattr(cursor.Cursor, "feed", counting)
    long = "".join(f"{marker} line\n" for marker in (form.opening, *form.markers)) * 100
    call = Call("edit", {"text": long + " " * 2000, "either": f'["{"a" * 2000}'})
    text = " " * 2000 + form.write(call)
    pieces = [text[at : at + 4] for at in range(0, len(text), 4)]
    assert stream(shape_of(form), pieces)[2][0][2] == call
    assert sum(held) < 5 * len(text)
