"""Reasoning, its budget, and constraints that start after it or at a trigger."""

import pytest

from skipstone import Constraint
from skipstone.types import ReasoningMarkers, ReplyMarkers
from tests.fake_backend import END
from tests.grammar.pieces import PIECES, run

ANSWER = Constraint(regex=r"\{[34]\}")


def thinking(opened=True, budget=None):
    closing = "</think>"
    endings = tuple(tuple(PIECES.encode(closing[begun:])) for begun in range(len(closing)))
    markers = {"opening": "<think>", "closing": closing, "endings": endings}
    return ReplyMarkers(thinking=ReasoningMarkers(**markers, opened=opened, budget=budget))


@pytest.mark.parametrize("after", ["", "\n"], ids=["brace in the token", "newline in the token"])
def test_a_constraint_starts_where_the_reasoning_ends(after):
    wishes = [f"any thing</think>{after}{{4}}", "any thing</think>{4}"]
    assert run(wishes, constraint=ANSWER, markers=thinking()).text == "any thing</think>{4}"


def test_a_model_may_open_its_own_reasoning_or_answer_at_once():
    for text in ("<think>hm</think>{3}", "{3}"):
        assert run(text, constraint=ANSWER, markers=thinking(opened=False)).text == text


def test_without_reasoning_the_constraint_applies_from_the_first_token():
    assert run("<think>hm</think>{3}", constraint=ANSWER).text[0] == "{"


def test_a_constrained_reply_cannot_end_in_its_reasoning():
    choice = run("hm", constraint=ANSWER, markers=thinking(), max_tokens=9).choices[0]
    assert choice.finish_reason == "length"


@pytest.mark.parametrize(
    ("opened", "budget", "wanted", "text"),
    [
        (True, 3, "xyzzy", "xyz</think>"),
        (True, 0, "xyzzy", "</think>"),
        (True, 3, "xy</think>ok", "xy</think>ok"),
        (True, 50, "xy</think>ok", "xy</think>ok"),
        (False, 2, "<think>xyzzy", "<think>xy</think>"),
        (False, 0, "no <think>xyzzy", "no <think>xyzzy"),
    ],
)
def test_a_spent_budget_closes_the_reasoning(opened, budget, wanted, text):
    assert run(wanted, markers=thinking(opened, budget)).text == text


def test_the_closing_and_the_answers_start_are_forced_together():
    done = run(["xyzzy", "xy</think>{4}"], constraint=ANSWER, markers=thinking(budget=2))
    assert (done.text, done.usage.forward_passes) == ("xy</think>{4}", 3)


def test_a_constraint_arms_at_each_trigger_and_text_is_free_between():
    call = Constraint(regex=r"\{[34]\}</c>", trigger="<c>")
    wishes = ["hi <c>oops", "hi <c>{3}</c> so <c>{no", "hi <c>{3}</c> so <c>{4}</c> bye"]
    assert run(wishes[2], constraint=call).text == wishes[2]
    assert run(wishes[0], constraint=call).text[:7] == "hi <c>{"
    assert run(wishes[1], constraint=call).text[-5:] == "}</c>"
    assert run("no call", constraint=call).text == "no call"


def test_a_trigger_in_the_reasoning_is_only_text():
    call = Constraint(regex="3", trigger="<c>")
    assert run("<c>x</think><c>", constraint=call, markers=thinking()).text == "<c>x</think><c>3"


def test_markup_can_show_a_special_token():
    markers = ReplyMarkers(shown_ids=frozenset([END]))
    assert run("x", markers=markers, ignore_eos=True, max_tokens=2).text == "x<|end|>"
