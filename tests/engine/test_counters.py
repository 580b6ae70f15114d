from dataclasses import replace

from skipstone.loaded import LoadedModel
from skipstone.types import Request, SamplingParams
from tests.engine.driver import BYTES, Driver
from tests.fake_backend import FakeBackend

PROMPT = list(range(70))


def test_the_totals_add_up_to_the_requests_usage():
    driver = Driver(max_rows=16)
    usages = [
        driver.run(PROMPT, max_tokens=5, **options).usage
        for options in ({"n": 2}, {"best_of": 3}, {"beam_width": 3})
    ]
    stats = driver.engine.stats()
    assert stats.prompt_tokens == stats.prefix_cache_queries == 210
    assert stats.prefix_cache_hits == sum(usage.cached_tokens for usage in usages) == 128
    assert stats.generation_tokens == sum(usage.completion_tokens for usage in usages) == 30


def test_drafts_are_counted_by_the_position_of_each_kept_token():
    driver = Driver(drafter=lambda _: [65, 65, 66])
    driver.run(PROMPT, logit_bias={65: 100}, max_tokens=9)  # 1 token, then 3, 3 and 2.
    stats = driver.engine.stats()
    assert (stats.drafts, stats.draft_tokens, stats.accepted_tokens) == (3, 7, 5)
    assert stats.accepted_by_position == (3, 2)


def test_memory_moves_from_active_to_cached_when_a_request_ends():
    backend = FakeBackend(kv_tokens=320)
    backend.info = replace(backend.info, weight_bytes=1000, kv_bytes_per_token=10)
    model = LoadedModel("fake", backend, BYTES)
    backend.hold()
    stream = model.submit(Request(id="", prompt=PROMPT, params=SamplingParams(max_tokens=1)))
    backend.wait_for_pass(1)
    assert (model.memory(), model.stats().kv_cache_usage) == ((1000 + 3 * 320, 0), 0.3)
    backend.release()
    stream.result()
    assert model.memory() == (1000, 2 * 320)
    model.close()
