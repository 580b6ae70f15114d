"""Images in the step loop, on the fake back end: whatever else happens, each has its own answer."""

import random
import threading
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from skipstone.engine.cost import CostModel
from skipstone.errors import EngineError, RequestError
from skipstone.loaded import LoadedModel
from skipstone.server.metrics.exposition import Exposition
from skipstone.types import Adapter, Constraint, Probe, PromptImage, Request, SamplingParams
from tests.engine.driver import BYTES, Driver, answer
from tests.engine.test_engine import random_request, run_with_interruptions
from tests.fake_backend import IMAGE, FakeBackend, fake_tile

CAT, DOG = fake_tile("cat", 5, 8), fake_tile("dog", 5, 8)
ROW_BYTES = 8


def compose(*parts):
    """A request's prompt and images, from tiles and lists of tokens."""
    prompt, images = [], []
    for part in parts:
        if isinstance(part, list | bytes):
            prompt += part
        else:
            images.append(PromptImage(len(prompt), part))
            prompt += [IMAGE] * part.num_tokens
    return {"prompt": prompt, "images": images}


def alone(**options):
    return answer(Driver(FakeBackend(prefix_cache=False), max_rows=512).run(**options))


@pytest.mark.parametrize("seed", range(18))
def test_random_traffic_gives_the_answers_given_alone(seed):
    rng = random.Random(seed)
    limit_bytes = rng.choice([0, 100, 2**20])
    backend = FakeBackend(
        kv_tokens=160,
        page_size=4,
        prefix_cache=seed % 4 > 0,
        bidirectional=seed % 2 == 0,
        image_cache_bytes=limit_bytes,
    )
    backend.tower.slices = rng.choice([1, 3])
    drafter = (lambda tokens: tokens[-rng.randint(1, 6) :]) if seed % 3 == 0 else None
    driver = Driver(backend, drafter=drafter, max_rows=rng.choice([1, 7, 64]), max_running=6)
    lookalikes = [fake_tile(0), fake_tile(1), [IMAGE] * 6]
    parts = [*lookalikes, fake_tile(2, 4, 5), fake_tile(3, 1, 1), b"abc"]

    def make_request():
        _, options = random_request(rng)
        options |= compose(b"ab"[: rng.randint(0, 2)], *rng.choices(parts, k=rng.randint(1, 4)))
        return options | {"probe": rng.choice([None, None, Probe(layers=(1,))])}

    kept = run_with_interruptions(driver, rng, make_request)
    assert backend.vision.cache.used_bytes <= limit_bytes
    for request_id, options in kept.items():
        fresh = Driver(FakeBackend(prefix_cache=False), max_rows=512)
        assert answer(driver.result(request_id)) == answer(fresh.run(**options))
        if options["probe"]:
            rows = np.concatenate([part.hidden[1] for part in driver.probed[request_id]])
            assert np.array_equal(rows, fresh.probed["0"][0].hidden[1])


@pytest.mark.parametrize("before", [0, 5, 32, 37])
def test_only_the_same_image_hits_and_the_text_before_it_always_does(before):
    driver, opening = Driver(), b"x" * before
    others = [DOG, [IMAGE] * 40, replace(CAT, grid=(8, 5))]
    requests = [compose(opening, part, b"?" * 33) for part in (CAT, *others, CAT)]
    done = [driver.run(**request, max_tokens=30) for request in requests]
    assert [each.usage.cached_tokens for each in done] == [0, *[before] * 3, before + 72]
    assert [answer(each) for each in done] == [alone(**r, max_tokens=30) for r in requests]
    assert len({each.text for each in done}) == 3  # The fake decoder ignores the grid.
    assert {each.usage.prompt_tokens for each in done} == {before + 73}


def test_tiles_behind_a_hit_are_not_encoded():
    driver = Driver(FakeBackend(image_cache_bytes=0))
    driver.run(**compose(CAT, b"?" * 30), max_tokens=1)
    driver.run(**compose(CAT, b"?" * 30, DOG, b"!"), max_tokens=1)
    assert driver.backend.tower.started == [CAT, DOG]
    metrics = Exposition({}, {"m": driver.engine.stats()}).text().decode()
    assert 'skipstone:image_tiles_encoded_total{model_name="m"} 2.0' in metrics
    assert 'skipstone:image_tiles_reused_total{model_name="m"} 1.0' in metrics


def test_rows_are_shared_across_texts_adapters_and_concurrent_requests_but_not_salts():
    driver = Driver()
    driver.backend.tower.slices = 4
    for text in (b"a", b"b"):
        driver.add(**compose(text, CAT, b"and", CAT), max_tokens=1)
    driver.finish()
    driver.run(**compose(b"c", CAT), adapter=Adapter(digest="d", source=""), max_tokens=1)
    assert driver.backend.tower.started == [CAT]
    assert driver.engine.stats().image_tiles_reused == 4
    salted = driver.run(**compose(b"a", CAT), cache_salt="other", max_tokens=1)
    assert (driver.backend.tower.started, salted.usage.cached_tokens) == ([CAT, CAT], 0)


def test_the_rows_that_were_used_last_stay():
    driver = Driver(FakeBackend(prefix_cache=False, image_cache_bytes=80 * ROW_BYTES))
    cow = fake_tile("cow", 5, 8)
    for tile in (CAT, DOG, CAT, cow, CAT, DOG):
        driver.run(**compose(tile), max_tokens=1)
    assert driver.backend.tower.started == [CAT, DOG, cow, DOG]


def test_concurrent_requests_compute_a_shared_image_once():
    driver = Driver(max_rows=64)
    tiles = [fake_tile(n, 4, 8) for n in range(6)]
    ids = [driver.add(**compose(*tiles, question), max_tokens=1) for question in (b"a?", b"b?")]
    driver.finish()
    assert driver.backend.tower.started == tiles
    assert driver.result(ids[1]).usage.cached_tokens == 192


def test_rows_in_flight_take_bounded_memory():
    backend = FakeBackend(image_cache_bytes=100 * ROW_BYTES)
    driver, most_rows = Driver(backend, max_rows=4), 0
    for request in range(8):
        driver.add(**compose(*(fake_tile((request, n), 5, 8) for n in range(5))), max_tokens=1)
    while not driver.engine.idle:
        driver.step()
        most_rows = max(most_rows, backend.vision.cache.used_bytes // ROW_BYTES)
    assert len(backend.tower.started) == 40  # None twice.
    assert most_rows <= 100 + 2 * 40


def test_a_stream_gets_a_token_between_any_two_slices_and_text_overtakes():
    driver = Driver(step_ms=80)
    tower = driver.backend.tower
    stream = driver.add(b"go", max_tokens=200)
    tower.slices, tokens_at = 50, []
    tower.on_slice = lambda: tokens_at.append(len(driver.deltas[stream]))
    picture, short = driver.add(**compose(CAT), max_tokens=1), driver.add(b"hi", max_tokens=2)
    driver.step(10)
    assert driver.deltas[short][-1].finish_reason
    assert not driver.deltas[picture]
    driver.finish()
    assert tokens_at == list(range(1, 51))
    assert max(tower.budgets) <= 0.5


def test_encoding_counts_as_prefill_and_teaches_the_cost_model_nothing(monkeypatch):
    now, observed = [1.0], []
    monkeypatch.setattr("time.perf_counter", lambda: now[0])
    monkeypatch.setattr(CostModel, "observe", lambda _, spans, seconds: observed.append(seconds))
    driver = Driver()
    driver.backend.tower.on_slice = lambda: now.append(now.pop() + 60)
    usage = driver.run(**compose(CAT), max_tokens=2).usage
    assert (usage.queue_s, usage.prefill_s, observed) == (0, 60, [0, 0])


def test_encoding_stops_when_the_last_request_for_it_is_cancelled():
    driver = Driver()
    tower = driver.backend.tower
    tower.slices = 100
    first, second = (driver.add(**compose(text, CAT)) for text in (b"a", b"b"))
    driver.step(3)
    driver.engine.cancel(first)
    driver.step(3)
    driver.engine.cancel(second)
    assert not driver.engine.encoding
    driver.run(b"text", max_tokens=3)
    assert (tower.started, len(tower.budgets)) == ([CAT], 6)


def test_a_tile_that_fails_fails_only_the_requests_that_have_it():
    driver = Driver()
    driver.backend.tower.poison = DOG
    requests = [compose(CAT, DOG), compose(CAT, b"?"), compose(b"a", DOG), compose(b"text")]
    ids = [driver.add(**request, max_tokens=5) for request in requests]
    driver.finish()
    assert driver.failures.keys() == {ids[0], ids[2]}
    for index in (1, 3):
        assert answer(driver.result(ids[index])) == alone(**requests[index], max_tokens=5)


def test_a_pass_has_at_most_one_whole_image_beyond_its_rows():
    driver = Driver(FakeBackend(bidirectional=True), max_rows=8)
    for name in range(3):
        driver.add(**compose(b"abc", fake_tile(name, 5, 8), b"?"), max_tokens=1)
    driver.finish()
    assert max(sum(len(s.tokens) for s in spans) for spans in driver.backend.passes) in range(
        40, 48
    )


def test_healing_leaves_an_images_last_token():
    driver, letter = Driver(), ord("a")
    driver.image_token_id = letter
    options = {"constraint": Constraint(regex="a*b"), "heal": True, "max_tokens": 3}
    done = driver.run([letter] * 40, images=[PromptImage(0, CAT)], **options)
    assert done.usage.prompt_tokens == 40


@pytest.mark.parametrize(
    ("images", "message"),
    [
        ([PromptImage(0, CAT)], "40 placeholder tokens"),
        ([PromptImage(42, CAT)], "from position 42"),
        ([PromptImage(1, CAT), PromptImage(40, DOG)], "from position 40"),
        ([PromptImage(41, CAT), PromptImage(1, DOG)], "prompt's order"),
        ([PromptImage(-80, CAT)], "at least 0"),
        ([PromptImage(1, replace(CAT, grid=(0, 8)))], "empty"),
        ([PromptImage(1, replace(CAT, width=2))], "RGB"),
        ([CAT], "a list of PromptImage"),
    ],
)
def test_images_must_match_the_prompt(images, message):
    with pytest.raises(RequestError, match=message):
        Driver().add([1, *[IMAGE] * 80], images=images)


def test_a_model_without_a_processor_says_why_it_refuses_images():
    model = LoadedModel("fake", FakeBackend(), BYTES, no_images_reason="They are off.")
    with pytest.raises(RequestError, match="They are off"):
        model.submit(Request(id="", params=SamplingParams(), **compose(CAT)))
    model.close()


def test_closing_does_not_wait_for_a_tile():
    backend, encoding = FakeBackend(), threading.Event()
    backend.tower.slices, backend.tower.on_slice = 10**12, encoding.set
    processor = SimpleNamespace(placeholder_id=IMAGE)
    model = LoadedModel("fake", backend, BYTES, image_processor=processor)
    stream = model.submit(Request(id="", params=SamplingParams(), **compose(CAT)))
    assert encoding.wait(30)
    model.close()
    with pytest.raises(EngineError, match="closed"):
        stream.result()
