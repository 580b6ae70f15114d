"""Gemma 4's replies, with the slips that it makes, and its prompts."""

import pytest

from skipstone.chat.formats import THOUGHT
from skipstone.chat.formats.base import Call
from tests.chat.families import GEMMA, GEMMA_TOKENS, builder, text_of, tokenizer_with
from tests.chat.histories import TOOLS
from tests.chat.test_harmony import calling
from tests.chat.test_parser import TIME, parse
from tests.server.harness import user

OPEN, CLOSE = "<|channel>thought\n", "<channel|>"
CALL = "<|tool_call>call:get_time{}<tool_call|>"


@pytest.mark.parametrize("name", ["gemma4", None])
@pytest.mark.parametrize(
    ("text", "reasoning", "content"),
    [
        (f"{OPEN}Hm.\n{CLOSE}Yes.\n", "Hm.", "Yes.\n"),
        (f"<|channel>thought{CLOSE}Yes.", "", "Yes."),
        (f"<|channel>{OPEN}Hm.{CLOSE}Yes.", "Hm.", "Yes."),
        (f"Yes.{CLOSE}", "", "Yes."),
        (f"{CLOSE}thought is free", "", "thought is free"),
        (f"{OPEN}{CLOSE}Yes.{OPEN}{CLOSE}{CLOSE}", "", "Yes."),
        (f"{OPEN}A.{CLOSE}One {OPEN}B.{CLOSE}two.", "A.\n\nB.", "One two."),
    ],
)
def test_thoughts_and_their_markers_are_never_content(name, text, reasoning, content):
    assert parse(text, name, reasoning=THOUGHT) == (reasoning, content, [])


def test_a_call_may_start_before_the_thought_is_closed():
    assert parse(f"{OPEN}Hm.\n{CALL}", "gemma4", reasoning=THOUGHT) == ("Hm.", "", [TIME])
    assert parse(f"Hm.{CALL}{CLOSE}", "gemma4", reasoning=THOUGHT, starts_in_reasoning=True) == (
        ("Hm.", "", [TIME])
    )


def test_keys_and_strings_may_have_other_quotes():
    text = """<|tool_call>call:f{<|"|>a:b<|"|>:1,'c-d':"x\\n\\"y","e":[<|"|>z<|"|>,"w"]}"""
    assert parse(text, "gemma4")[2] == [Call("f", {"a:b": 1, "c-d": 'x\n"y', "e": ["z", "w"]})]


def test_text_beside_a_call_stays_before_it_and_the_turn_stays_open():
    chat = builder(GEMMA, tokenizer_with(GEMMA_TOKENS))
    assert text_of(chat, calling(content="Looking.\n", reasoning="Hm."), tools=TOOLS).endswith(
        f"<|turn>model\n{OPEN}Hm.{CLOSE}Looking.<|tool_call>call:tide{{}}<tool_call|>"
        "<|tool_response>Noon<tool_response|>"
    )


@pytest.mark.parametrize("special", [True, False])
def test_markers_that_a_user_types_stay_text(special):
    chat = builder(GEMMA, tokenizer_with(GEMMA_TOKENS, special=special))
    typed, plain = (chat.prompt(user(text)).token_ids for text in ("".join(GEMMA_TOKENS), "a"))
    assert [id_ for id_ in typed if id_ > 255] == [id_ for id_ in plain if id_ > 255]
