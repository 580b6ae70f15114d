"""The step loop on the fake back end: whatever else happens, a request gets its own answer."""

import random

import numpy as np
import pytest

from skipstone.cache.store import Span
from skipstone.engine.decoding.base import ChoiceState
from skipstone.engine.runner import MAX_SCORED_ROWS
from skipstone.types import Probe
from tests.engine.driver import Driver, alone, answer
from tests.fake_backend import END, FakeBackend


def text(length, seed=0):
    return list(random.Random(seed).randbytes(length))


def rows_run(backend):
    return sum(len(span.tokens) for spans in backend.passes for span in spans)


def one_pass(prompt, taps=()):
    """Every row's logits and taps, without the engine."""
    backend = FakeBackend()
    state, _ = backend.state.create()
    backend.state.reserve(state, len(prompt))
    result = backend.forward([Span(state, 0, prompt, len(prompt))], taps)
    return backend.head(result.hidden), result.taps


def test_a_greedy_reply_and_its_logprobs_follow_the_logits():
    prompt = text(70)
    done = Driver(max_rows=16).run(prompt, max_tokens=9, logprobs=0, prompt_logprobs=0)
    reply = list(done.choices[0].token_ids)
    logits, _ = one_pass(prompt + reply)
    assert reply == logits[69:-1].argmax(axis=1).tolist()
    logprobs = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    assert done.prompt_logprobs[0] is None
    assert [entry.logprob for entry in done.prompt_logprobs[1:] + done.choices[0].logprobs] == (
        pytest.approx(logprobs[np.arange(78), (prompt + reply)[1:]])
    )


def random_request(rng):
    prompt = text(rng.randint(0, 50), seed=rng.randint(0, 2)) + text(
        rng.randint(1, 9), rng.random()
    )
    sampling = {"temperature": rng.choice([0, 1]), "best_of": rng.choice([None, None, 5])}
    return prompt, {
        **rng.choice([sampling, sampling, {"beam_width": rng.choice([4, 7])}]),
        "max_tokens": rng.choice([0, 1, 5, 12, 30]),
        "n": rng.choice([1, 1, 2, 4]),
        "seed": rng.randint(0, 9),
        "frequency_penalty": rng.choice([0, 1.5]),
        "stop_token_ids": rng.choice([(), range(12)]),
        "logprobs": rng.choice([None, 2]),
        "prompt_logprobs": rng.choice([None, None, 1]),
        "priority": rng.choice([0, 0, 0, -1]),
        "cache_salt": rng.choice([None, None, "a"]),
    }


def run_with_interruptions(driver, rng, make_request):
    """Add requests, and pause and cancel some. Gives the arguments of those that finished."""
    kept = {}
    for _ in range(14):
        options = make_request()
        kept[driver.add(**options)] = options
        if rng.random() < 0.2:
            driver.engine.cancel(dropped := rng.choice(list(kept)))
            del kept[dropped]
        for _ in range(rng.randint(0, 6)):
            driver.engine.pause(str(rng.randrange(len(driver.prompts))), rng.random() < 0.5)
            driver.step()
            driver.backend.state.check()
    for request_id in kept:
        driver.engine.pause(request_id, False)
    driver.finish()
    assert not driver.failures
    return kept


@pytest.mark.parametrize("seed", range(25))
def test_random_traffic_on_a_small_cache_gives_the_answers_given_alone(seed):
    rng = random.Random(seed)
    backend = FakeBackend(kv_tokens=96, page_size=4, prefix_cache=seed % 4 > 0)
    drafter = (lambda tokens: tokens[-rng.randint(1, 6) :]) if seed % 3 == 0 else None
    driver = Driver(backend, drafter=drafter, max_rows=rng.choice([1, 7, 64]), max_running=6)

    def make_request():
        prompt, options = random_request(rng)
        return {"prompt": prompt, "probe": rng.choice([None, Probe(layers=(1,))]), **options}

    kept = run_with_interruptions(driver, rng, make_request)
    for request_id, options in kept.items():
        prompt, probe = options.pop("prompt"), options.pop("probe")
        assert answer(driver.result(request_id)) == alone(prompt, **options)
        if probe:
            rows = np.concatenate([part.hidden[1] for part in driver.probed[request_id]])
            assert np.array_equal(rows, one_pass(prompt, [1])[1][1])


def test_a_page_that_is_not_copied_changes_the_answer():
    backend = FakeBackend()
    backend.state._copy_page = lambda source, target: None
    options = {"n": 2, "max_tokens": 5}
    assert answer(Driver(backend).run(text(40), **options)) != alone(text(40), **options)


def test_overlapping_requests_keep_their_own_settings():
    driver, expected = Driver(), {}
    for token, length in enumerate([2, 40, 7, 19, 3, 33, 12, 5, 26, 9, 15, 22], start=65):
        expected[driver.add(text(20), logit_bias={token: 100}, max_tokens=length)] = (
            chr(token) * length
        )
        driver.step(2)
    driver.finish()
    assert {request_id: driver.result(request_id).text for request_id in expected} == expected


def test_choices_compute_the_prompt_once():
    driver = Driver(FakeBackend(prefix_cache=False))
    done = driver.run(text(100), n=5, temperature=1, seed=1, max_tokens=4)
    assert len({choice.token_ids for choice in done.choices}) == 5
    assert rows_run(driver.backend) == 100 + 5 * 3
    assert (done.usage.prompt_tokens, done.usage.completion_tokens) == (100, 20)


def test_a_hit_recomputes_its_last_token_and_shows_only_in_cached_tokens():
    driver = Driver()
    cold, warm = (driver.run(text(96), max_tokens=1) for _ in range(2))
    assert answer(cold) == answer(warm)
    assert [(d.usage.prompt_tokens, d.usage.cached_tokens) for d in (cold, warm)] == [
        (96, 0),
        (96, 95),
    ]
    assert driver.run(text(96), max_tokens=1, cache_salt="other").usage.cached_tokens == 0


def test_a_reply_is_cached_for_the_next_turn():
    driver = Driver()
    reply = driver.run(text(10), max_tokens=60).choices[0].token_ids
    assert driver.run([*text(10), *reply, 1], max_tokens=1).usage.cached_tokens == 64


def test_prompt_logprobs_never_hold_a_long_prompts_logits_at_once():
    driver = Driver()
    done = driver.run(text(500), prompt_logprobs=1, max_tokens=0)
    assert [entry.token_id for entry in done.prompt_logprobs[1:]] == text(500)[1:]
    assert max(driver.backend.head_rows) == MAX_SCORED_ROWS
    assert (done.text, done.choices[0].finish_reason, done.usage.completion_tokens) == (
        "",
        "length",
        0,
    )


@pytest.mark.parametrize("steps", [0, 2, 12], ids=["queued", "in the prompt", "in the reply"])
def test_cancelling_ends_the_work_and_frees_the_pages(steps):
    driver = Driver(FakeBackend(max_model_len=8192), max_rows=32)
    request_id = driver.add(text(200), max_tokens=4000, n=3)
    driver.step(steps)
    assert bool(driver.engine.stats().pages_used) == bool(steps)
    driver.engine.cancel(request_id)
    driver.step()
    stats = driver.engine.stats()
    assert (stats.running, stats.waiting, stats.pages_used) == (0, 0, 0)
    assert len(driver.backend.passes) == steps


def test_a_request_that_fails_a_pass_fails_alone():
    driver = Driver()
    driver.backend.poison = END
    good = driver.add(text(30), max_tokens=8)
    driver.step(2)
    bad = [driver.add([1, END]), driver.add([1], n=3, logit_bias={END: 100}, ignore_eos=True)]
    driver.finish()
    assert list(driver.failures) == bad
    assert "poisoned" in driver.failures[bad[0]].message
    assert answer(driver.result(good)) == alone(text(30), max_tokens=8)


def test_a_drafter_that_fails_fails_no_request():
    driver = Driver(drafter=lambda tokens: [1 // (len(tokens) % 3)])
    assert answer(driver.run([5], max_tokens=8)) == alone([5], max_tokens=8)


def test_a_request_that_fails_after_a_pass_fails_alone(monkeypatch):
    push = ChoiceState.append_token
    monkeypatch.setattr(
        ChoiceState, "append_token", lambda r, *sample: 5 // r.tokens[0] and push(r, *sample)
    )
    driver = Driver()
    bad, good = driver.add([0], n=2), driver.add([5], max_tokens=8)
    driver.finish()
    assert list(driver.failures) == [bad]
    assert answer(driver.result(good)) == alone([5], max_tokens=8)


@pytest.mark.parametrize("wrong_at", [0, 2, 5])
@pytest.mark.parametrize("ending", ["length", "stop id", "stop string"])
def test_drafts_save_passes_and_change_nothing(wrong_at, ending):
    prompt = text(30)
    options = {"temperature": 1, "seed": 3, "logprobs": 1, "frequency_penalty": 2, "min_tokens": 4}
    options |= {"max_tokens": 21, "allowed_token_ids": range(97, 123)}
    free = alone(prompt, **options).choices[0]
    options |= {
        "stop id": {"stop_token_ids": [free.token_ids[14]]},
        "stop string": {"stop": free.text[13:16]},
    }.get(ending, {})
    truth = prompt + list(free.token_ids)

    def drafter(tokens):
        guesses = truth[len(tokens) :][:5]
        return [0 if at == wrong_at else guess for at, guess in enumerate(guesses)]

    driver = Driver(FakeBackend(page_size=4), drafter=drafter)
    done = driver.run(prompt, **options)
    assert answer(done) == alone(prompt, **options)
    assert done.choices[0].finish_reason == ending.split()[0]
    later_tokens = done.usage.completion_tokens - 1
    assert len(driver.backend.passes) == 1 + -(-later_tokens // (wrong_at + 1))


def test_a_probe_gets_every_row_even_on_a_cached_prompt():
    driver, prompt = Driver(max_rows=48), text(100)
    driver.run(prompt[:80], max_tokens=20)
    driver.add(text(9, seed=1), max_tokens=9)
    probe = Probe(layers=(0, 2))
    request_id = driver.add(prompt, max_tokens=3, logit_bias={7: 50}, probe=probe)
    driver.finish()
    _, taps = one_pass(prompt, probe.layers)
    parts = driver.probed[request_id]
    for layer in probe.layers:
        assert np.array_equal(np.concatenate([part.hidden[layer] for part in parts]), taps[layer])
    assert len(parts) == 3


def test_many_different_prompts_leave_nothing_behind_but_a_bounded_cache():
    driver = Driver(FakeBackend(kv_tokens=256, page_size=8))
    for batch in range(100):
        for index in range(20):
            driver.add(text(20, seed=f"{batch} {index}"), max_tokens=1, cache_salt=str(batch))
        driver.finish()
    store, engine = driver.backend.state, driver.engine
    assert len(store._tree.children) <= len(store._tree.nodes) <= 32
    assert sum(map(len, engine._cost._queued.values())) < 30
    assert not store._states
    assert not engine.request_ids
