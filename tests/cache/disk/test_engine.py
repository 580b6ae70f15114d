"""An engine with the folder. `cached` also checks each answer against an engine with no cache."""

import random

import pytest

from skipstone.cache.disk import reader, writer
from skipstone.types import Probe
from tests.cache.disk.fakes import PAGE, Gate, cached_after_start, files, prompt, started
from tests.engine.driver import alone, answer

PROMPT = prompt(0, 10)


def test_a_prompt_survives_a_restart_and_is_not_written_twice(tmp_path):
    assert cached_after_start(tmp_path, PROMPT) == 0
    with started(tmp_path) as driver:
        assert driver.cached(PROMPT) == 40
        assert driver.backend.passes[0][0].start == 40
    assert (driver.disk.stats.restored_tokens, driver.disk.stats.written_bytes) == (40, 0)


def test_a_hit_ends_at_the_last_whole_page_that_agrees(tmp_path):
    cached_after_start(tmp_path, PROMPT)
    assert cached_after_start(tmp_path, [*PROMPT[:23], *prompt(1, 3)]) == 20
    assert cached_after_start(tmp_path, PROMPT[:40]) == 36  # The last token is always computed.
    assert cached_after_start(tmp_path, PROMPT[PAGE:]) == 0


def test_a_reply_is_kept_for_the_next_turn(tmp_path):
    with started(tmp_path) as driver:
        reply = driver.run(PROMPT, max_tokens=20).choices[0].token_ids
    assert cached_after_start(tmp_path, [*PROMPT, *reply, 1, 2]) == 60


def test_a_prompt_survives_eviction_from_memory(tmp_path):
    with started(tmp_path, kv_tokens=48) as driver:
        driver.cached(PROMPT)
        driver.cached(prompt(1, 11))
        driver.disk.writer.flush()
        assert driver.cached(PROMPT) == 40
        assert driver.disk.stats.restored_tokens == 40


def test_a_restore_goes_on_from_a_hit_that_ends_inside_a_page(tmp_path):
    cached_after_start(tmp_path, PROMPT)
    with started(tmp_path) as driver:
        driver.cached(other := [*PROMPT[:10], *prompt(1, 2)])
        assert (driver.cached(PROMPT), driver.cached(other)) == (40, 18)


def test_engines_share_the_folder_as_they_run(tmp_path):
    with started(tmp_path) as first, started(tmp_path) as second:
        first.cached(PROMPT)
        first.disk.writer.flush()
        assert second.cached(PROMPT) == 40


def test_salts_and_models_share_nothing(tmp_path):
    for expected in (0, 40):
        for salt in (None, "a", "null", "../\0\ud800"):
            assert cached_after_start(tmp_path, PROMPT, cache_salt=salt) == expected
        assert cached_after_start(tmp_path, PROMPT, model="other") == expected


def test_rows_whose_outputs_are_wanted_are_computed(tmp_path):
    cached_after_start(tmp_path, PROMPT)
    with started(tmp_path) as driver:
        assert driver.cached(PROMPT, prompt_logprobs=1) == 0
    with started(tmp_path) as driver:
        assert driver.cached(PROMPT, probe=Probe(layers=(1,))) == 0


def test_a_stream_goes_on_while_a_read_waits(tmp_path, monkeypatch):
    cached_after_start(tmp_path, PROMPT)
    with started(tmp_path) as driver:
        stream, gate = driver.add([1], max_tokens=20), Gate(monkeypatch, "read", passes=3)
        waiting = driver.add(PROMPT, max_tokens=2)
        driver.step(20)
        assert len(driver.result(stream).choices[0].token_ids) == 20
        assert not driver.deltas[waiting]
        gate.open()
        driver.finish()
        assert driver.result(waiting).usage.cached_tokens == 40


def test_a_cancelled_restore_leaves_its_pages_to_their_next_owner(tmp_path, monkeypatch):
    cached_after_start(tmp_path, PROMPT)
    with started(tmp_path, kv_tokens=44) as driver:
        gate, cancelled = Gate(monkeypatch, "read", passes=3), driver.add(PROMPT, max_tokens=2)
        driver.step()
        assert gate.reached.wait(30)
        driver.engine.cancel(cancelled)
        stream = driver.add([1], max_tokens=42)
        driver.step(40)  # It now has every page.
        gate.open()
        driver.disk.reader.close()
        driver.finish()
        assert answer(driver.result(stream)) == alone([1], max_tokens=42)


def test_a_prompt_is_computed_if_the_disk_hangs(tmp_path, monkeypatch):
    cached_after_start(tmp_path, PROMPT)
    with started(tmp_path) as driver:
        gate, request = Gate(monkeypatch, "read", passes=3), driver.add(PROMPT, max_tokens=2)
        driver.step()
        assert gate.reached.wait(30)
        monkeypatch.setattr(reader, "_PATIENCE_S", 0)
        driver.finish()
        assert answer(driver.result(request)) == alone(PROMPT, max_tokens=2)
        assert driver.result(request).usage.cached_tokens == 3 * PAGE
        assert driver.cached(prompt(1, 5)) == 0
    gate.open()


def test_prompts_that_arrive_together_read_their_shared_prefix_once(tmp_path, monkeypatch):
    cached_after_start(tmp_path, PROMPT)
    with started(tmp_path) as driver:
        first = Gate(monkeypatch, "read")
        second = Gate(monkeypatch, "read", passes=10)  # The first request needs ten files.
        requests = [driver.add([*PROMPT[:40], token], max_tokens=2) for token in range(8)]
        driver.step()
        first.open()
        while not driver.deltas[requests[0]]:
            driver.step()
        driver.step(10)  # Enough for the others, unless they wait for the disk.
        assert driver.engine.idle
        assert [driver.result(each).usage.cached_tokens for each in requests] == [40] * 8
        assert driver.disk.stats.restored_tokens == 40
        second.open()


@pytest.mark.parametrize(("copied_pages", "restored"), [(100, 40), (6, 24)])
def test_pages_evicted_before_their_turn_are_copied_up_to_a_bound(
    tmp_path, monkeypatch, copied_pages, restored
):
    monkeypatch.setattr(writer, "_MAX_COPIED_BYTES", copied_pages * 4 * PAGE)
    gate = Gate(monkeypatch, "tidy")
    with started(tmp_path, kv_tokens=48) as driver:
        driver.cached(PROMPT)
        driver.cached(prompt(1, 11))
        assert not files(tmp_path)
        gate.open()
    assert cached_after_start(tmp_path, PROMPT) == restored
    assert cached_after_start(tmp_path, prompt(1, 11)) == 44


def test_closing_gives_up_on_a_disk_that_hangs(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(writer, "_PATIENCE_S", 0)
    gate = Gate(monkeypatch, "write")
    assert cached_after_start(tmp_path, PROMPT) == 0
    gate.open()
    assert "does not answer" in caplog.text


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(s, marks=pytest.mark.slow) for s in range(2, 20))]
)
def test_random_traffic_keeps_its_answers_and_the_accounts(tmp_path, seed):
    rng, restored = random.Random(seed), 0
    for _ in range(3):
        limit = rng.choice([2000, 10**6])
        with started(tmp_path, kv_tokens=rng.choice([64, 200]), limit_bytes=limit) as driver:
            asked = {}
            for _ in range(12):
                tokens = [*prompt(rng.randrange(3), 10)[: rng.randint(1, 40)], rng.randrange(2)]
                options = {"max_tokens": rng.randint(1, 9), "n": rng.choice([1, 2]), "seed": 1}
                options |= {"temperature": 1, "cache_salt": rng.choice([None, None, "a"])}
                asked[driver.add(tokens, priority=rng.randrange(2), **options)] = tokens, options
                driver.step(rng.randrange(4))
                if rng.random() < 0.2:
                    driver.engine.cancel(asked.popitem()[0])
                driver.backend.state.check()
            driver.finish()
            for request, (tokens, options) in asked.items():
                assert answer(driver.result(request)) == alone(tokens, **options)
        restored += driver.disk.stats.restored_tokens
        assert sum(file.stat().st_size for file in files(tmp_path)) <= limit
    assert restored
