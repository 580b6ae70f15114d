"""Gemma 4's published templates, and transformers' parser of its replies."""

import random

import pytest

from skipstone.chat.formats.base import Call
from skipstone.checkpoint.gguf.templates import default_template
from tests.chat.families import GEMMA_TOKENS, builder, text_of, tokenizer_with
from tests.chat.test_parser import cut, read
from tests.peers.test_trl_templates import CALLS, NESTED_TOOL, QUESTION, TOOL, history, templates  # noqa: F401

pytestmark = pytest.mark.slow

TOKENIZER = tokenizer_with(GEMMA_TOKENS)
THINKING = {"tools": [TOOL], "chat_template_kwargs": {"enable_thinking": True}}
# The first two published, which give a tool's result a turn of its own.
EARLY = ("gemma4_v2.jinja", "gemma4_v6.jinja")


@pytest.fixture(scope="module")
def chats(templates):  # noqa: F811
    found = {n: builder(s, TOKENIZER) for n, (s, _) in templates.items() if n.startswith("gemma4")}
    assert len(found) >= 10
    return found


def test_the_turn_ends_where_the_model_s_own_config_says(chats):
    for name, chat in chats.items():
        ends = {TOKENIZER.added_tokens[id_] for id_ in chat.ends.ids}
        assert ends == {"<turn|>", "<|tool_response>"}, name


def test_a_tool_loop_goes_on_from_what_the_model_wrote(chats):
    question, calling, *results = history(CALLS)
    calling |= {"reasoning": "Hm.", "content": "Looking."}
    for name, chat in chats.items():
        first = chat.prompt([question], **THINKING)
        second = text_of(chat, [question, calling, *results], **THINKING)
        reply = second.removeprefix(TOKENIZER.decode(first.token_ids))
        reply = reply.partition("<turn|>" if name in EARLY else "<|tool_response>")[0]
        expected = ("" if name in EARLY else "Hm.", "Looking.", CALLS)
        assert read(first.reply_format, list(reply)) == expected, name
        openings = ("<tool_response|>", "<|channel>thought\n", "<|turn>model\n")
        assert second.endswith(openings), name
        shape = chat.prompt([question, calling, *results], **THINKING).reply_format
        assert shape.starts_in_reasoning == second.endswith(openings[1]), name


@pytest.mark.parametrize(("name", "per_layer"), [("gemma4_v10.jinja", 0), ("gemma4_v5.jinja", 256)])
def test_the_template_for_a_file_with_none_writes_as_the_published_ones(chats, name, per_layer):
    sizes = {"general.architecture": "gemma4", "gemma4.embedding_length_per_layer_input": per_layer}
    ours = builder(default_template(sizes), TOKENIZER)
    question, calling, *results = history(CALLS)
    messages = [
        *({"role": "system", "content": "Be brief. "}, question),
        *(calling | {"reasoning": "Hm.", "content": "Looking."}, *results, calling, *results),
        *({"role": "assistant", "content": "At noon.", "reasoning": "So."}, question),
    ]
    for start, end in [(0, 2), (1, 2), (0, 5), (0, 8), (0, 9), (1, 10)]:
        for fields in ({}, THINKING, {"tools": [TOOL, NESTED_TOOL]}):
            part = messages[start:end]
            assert text_of(ours, part, **fields) == text_of(chats[name], part, **fields)


def test_replies_are_split_as_transformers_splits_them(chats):
    from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS
    from transformers.utils.chat_parsing import parse_response

    shape = chats["gemma4_v10.jinja"].prompt([QUESTION], **THINKING).reply_format
    nested = Call("get_tide", {"at": [{"h": -1.5, "m": None}, 'a, b: {"c"}'], "on": {}})
    rng = random.Random(0)
    for _ in range(100):
        text = rng.choice(["", "<|channel>thought\nA {b}: c.\n<channel|>"]) + rng.choice(
            ["", "So."]
        )
        calls = rng.sample([*CALLS, nested], rng.randrange(3))
        text += "".join(map(shape.call_format.write, calls))
        theirs = parse_response(text, _RESPONSE_TEMPLATE_FALLBACKS["gemma4",], prefix="")
        expected = (
            *(theirs.get(key, "") for key in ("reasoning_content", "content")),
            [Call(**call["function"]) for call in theirs.get("tool_calls", [])],
        )
        assert read(shape, cut(rng, text)) == expected
