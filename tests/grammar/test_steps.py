"""Step callbacks: when they fire, what they see and inject, and whom they can hold up."""

import asyncio
import threading

import pytest

from skipstone import LLM, Constraint, EngineError, RequestError, Steps
from tests.grammar.pieces import PIECES, PROMPT, driver, run


@pytest.fixture(scope="module")
def llm(tiny_model):
    with LLM(tiny_model, progress=False) as llm:
        yield llm


FREE = {"max_tokens": 6, "temperature": 0, "ignore_eos": True}


def test_a_callback_fires_every_k_tokens_and_changes_nothing():
    seen = []
    assert run("1x2y3z4", steps=Steps(seen.append, every=3)).text == "1x2y3z4"
    assert [(c.step, c.text, c.all_text, c.trigger) for c in seen] == [
        (0, "1x2", "1x2", None),
        (1, "y3z", "1x2y3z", None),
    ]
    assert (seen[1].token_ids, seen[1].all_token_ids) == (tuple(b"y3z"), tuple(b"1x2y3z"))


def test_forced_tokens_count_and_captures_are_seen():
    seen = []
    grammar = Constraint(grammar='start: a "----" /[xy]{2}/\na[capture]: /[34]/')
    run("3----xy", constraint=grammar, steps=Steps(seen.append, every=4))
    assert [(c.text, c.captures["a"].text) for c in seen] == [("3----", "3")]


@pytest.mark.parametrize(
    ("trigger", "wanted", "kept"),
    [("END!", "x EN y END!", "x EN y "), ("b", "xabc", "xa"), ("wait", "so wait", "so ")],
)
def test_an_injection_replaces_its_trigger_which_is_never_streamed(trigger, wanted, kept):
    steps = Steps(lambda _: "[ok]", triggers=[trigger])
    done = run([wanted, kept + "[ok]z"], steps=steps, trace=0)
    assert done.text == PIECES.decode(done.choices[0].token_ids[:-1]) == kept + "[ok]z"
    origins = [t.origin for t in done.choices[0].trace]
    assert origins.index("backtracked") < origins.index("injected")
    assert done.usage.ff_tokens >= 4


def test_a_trigger_stays_if_nothing_is_injected():
    seen = []
    assert run("x. y. z", steps=Steps(seen.append, triggers=["."])).text == "x. y. z"
    assert [(c.trigger, c.text) for c in seen] == [(".", "x."), (".", " y.")]


def test_the_model_goes_on_from_injected_bytes_as_from_a_prompt():
    steps = Steps(lambda c: None if c.step else "é".encode(), every=2)
    tokens = run(steps=steps, max_tokens=9).choices[0].token_ids
    assert bytes(tokens[2:4]) == "é".encode()
    assert driver().run([*PROMPT, *tokens[:4]], max_tokens=5).choices[0].token_ids == tokens[4:]


def test_an_injection_passes_through_the_grammar():
    grammar = Constraint(grammar='start: a "; " a "."\na[capture="__LIST_APPEND:a"]: /[a-z]+/')
    choice = run("xq", constraint=grammar, steps=Steps(lambda _: "y; z.", triggers=["q"])).choices[
        0
    ]
    assert (choice.text, choice.finish_reason) == ("xy; z.", "stop")
    assert [capture.text for capture in choice.captures["a"]] == ["xy", "z"]


def test_an_injection_that_the_grammar_forbids_fails_only_its_request():
    engine, letters = driver(), Constraint(regex="[d-h]{5}")
    bad = engine.add(PROMPT, constraint=letters, steps=Steps(lambda _: "7", every=1))
    good = engine.add(PROMPT, constraint=letters)
    engine.finish()
    assert "injected b'7', which the constraint forbids" in engine.failures[bad].message
    assert len(engine.result(good).text) == 5


def test_a_long_injection_stops_at_max_tokens():
    choice = run("x", steps=Steps(lambda _: "y" * 999, every=1), max_tokens=5).choices[0]
    assert (choice.text, choice.finish_reason) == ("xyyyy", "length")


def test_a_waiting_callback_gives_up_its_pages_to_others():
    engine = driver(max_model_len=64, kv_tokens=64, page_size=4)
    waiting = engine.add([1] * 40, max_tokens=9, steps=Steps(lambda _: None, every=4))
    engine.step(6)
    other = engine.add([2] * 50, max_tokens=9)
    engine.step(12)
    assert engine.result(other)
    engine.finish()
    assert engine.result(waiting).choices == driver().run([1] * 40, max_tokens=9).choices


def test_a_slow_callback_pauses_only_its_own_request(llm):
    entered, leave = threading.Event(), threading.Event()
    steps = Steps(lambda _: entered.set() or (leave.wait(30) and None), every=2)
    with llm.stream("a", **FREE, steps=steps) as slow:
        assert entered.wait(30)
        other = llm.generate("a", **FREE, steps=Steps(lambda _: None, every=1))
        leave.set()
        assert slow.result().choices == other.choices


@pytest.mark.parametrize(
    ("answer", "plain"),
    [({"injected_text": "x"}, "x"), ({"injected_bytes": b"x"}, "x"), ({}, None)],
)
def test_a_callback_may_answer_as_guidances_do(llm, answer, plain):
    def text(answer):
        return llm.generate("a", **FREE, steps=Steps(lambda _: answer, every=2)).text

    assert text(answer) == text(plain) != text("y")


@pytest.mark.parametrize(
    ("callback", "cause"),
    [
        (lambda _: 1 / 0, ZeroDivisionError),
        (lambda _: 5, TypeError),
        (lambda _: {"a": "x"}, TypeError),
    ],
)
def test_a_callback_that_raises_fails_only_its_own_request(llm, callback, cause):
    beside = llm.stream("b", **FREE)
    with pytest.raises(EngineError, match="step callback") as caught:
        llm.generate("a", **FREE, steps=Steps(callback, every=1))
    assert isinstance(caught.value.__cause__, cause)
    assert beside.result().usage.completion_tokens == 6


def test_an_async_callback_runs_on_its_callers_loop_or_on_its_own(llm):
    loops = []

    async def callback(context):
        loops.append(asyncio.get_running_loop())
        await asyncio.sleep(0)
        return None if context.step else "!"

    async def main():
        options = {**FREE, "steps": Steps(callback, every=2)}
        results = await llm.agenerate(["a", "a"], **options)
        results.append(await llm.stream("a", **options).aresult())
        assert set(loops) == {asyncio.get_running_loop()}
        return [*results, llm.generate("a", **options)]  # This one blocks the loop.

    (text,) = {result.text for result in asyncio.run(main())}
    assert "!" in text


def test_cancelling_a_request_cancels_its_callback(llm):
    async def main():
        entered, cancelled = asyncio.Event(), asyncio.Event()

        async def callback(_):
            entered.set()
            try:
                await asyncio.sleep(60)
            finally:
                cancelled.set()

        task = asyncio.create_task(llm.agenerate("a", **FREE, steps=Steps(callback, every=1)))
        await entered.wait()
        task.cancel()
        await asyncio.wait_for(cancelled.wait(), 30)

    asyncio.run(main())


@pytest.mark.parametrize(
    "options",
    [
        {"steps": Steps(print)},
        {"steps": Steps(print, every=0)},
        {"steps": Steps(print, triggers=[""])},
        {"steps": Steps(print, triggers=["\ud800"])},
        {"steps": Steps(print, every=1), "beam_width": 2},
    ],
)
def test_steps_that_cannot_work_are_refused(llm, options):
    with pytest.raises(RequestError):
        llm.generate("a", **options)
