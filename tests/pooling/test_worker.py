import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace

import numpy as np
import pytest

from skipstone.engine.host import watchdog
from skipstone.errors import EngineError
from skipstone.pooling.requests import EmbedRequest
from skipstone.pooling.scheduler import PoolingScheduler, QueuedTexts
from skipstone.pooling.worker import LoadedPooler
from tests.fake_pooler import POISON, FakePooler, fake_row
from tests.server.harness import wait_until

BULK = [f"{index:060}" for index in range(2000)]


@pytest.fixture
def gated():
    """A model that is inside the first pass of a bulk, and the bulk's future."""
    pooler = FakePooler(gated=True)
    model = LoadedPooler("fake", pooler)
    bulk = submit(model, BULK)
    pooler.entered.acquire()
    yield model, pooler, bulk
    pooler.allow_all()
    model.close()


def submit(model, texts):
    return model.submit(model.prepare(EmbedRequest(texts=texts)))


def rows(texts):
    return np.array([fake_row(text.encode()) for text in texts], np.float32).reshape(-1, 8)


def test_each_caller_gets_its_own_rows_in_order():
    model = LoadedPooler("fake", FakePooler())
    rng = random.Random(0)
    jobs = [
        [f"{job} {index}" * rng.randint(1, 8) for index in range(rng.choice([0, 1, 3, 200]))]
        for job in range(40)
    ]
    with ThreadPoolExecutor(8) as callers:
        answers = callers.map(lambda t: model.run(model.prepare(EmbedRequest(texts=t))), jobs)
        for texts, answer in zip(jobs, answers, strict=True):
            np.testing.assert_array_equal(answer, rows(texts))
    stats = model.stats()
    assert (stats.running, stats.waiting, stats.texts) == (0, 0, sum(map(len, jobs)))
    model.close()


def test_queries_overtake_a_bulk_and_share_a_pass(gated):
    model, pooler, bulk = gated
    queries = [submit(model, [text]) for text in ("one", "two")]
    pooler.allow(2)
    assert not wait(queries, timeout=60).not_done
    assert pooler.passes[1] == [b"one", b"two"]
    assert not bulk.done()
    pooler.allow_all()
    np.testing.assert_array_equal(bulk.result(), rows(BULK))


def test_cancelling_drops_the_rest_of_a_job(gated):
    model, pooler, bulk = gated
    assert bulk.cancel()
    pooler.allow_all()
    submit(model, ["next"]).result()
    assert pooler.passes[1:] == [[b"next"]]
    assert not wait([bulk], timeout=60).not_done


def test_a_failed_pass_fails_only_the_request_at_fault(gated):
    model, pooler, bulk = gated
    bad, good = submit(model, [[POISON]]), submit(model, ["good"])
    broken = model.submit(replace(model.prepare(EmbedRequest(texts=["x"])), finish=lambda _: 1 / 0))
    pooler.allow_all()
    with pytest.raises(EngineError, match="poisoned"):
        bad.result()
    with pytest.raises(EngineError, match="ZeroDivisionError"):
        broken.result()
    np.testing.assert_array_equal(good.result(), rows(["good"]))
    np.testing.assert_array_equal(bulk.result(), rows(BULK))
    assert model.alive


def test_closing_fails_what_waits(gated):
    model, pooler, bulk = gated
    waiting = submit(model, ["late"])
    assert model.stats().running + model.stats().waiting == 2
    closer = threading.Thread(target=model.close)
    closer.start()
    while model.alive:
        closer.join(0.001)
    pooler.allow_all()
    closer.join()
    for future in (bulk, waiting):
        with pytest.raises(EngineError, match="closed"):
            future.result()
    assert pooler.closed
    with pytest.raises(EngineError, match="closed"):
        submit(model, ["later"])


def test_a_pass_that_hangs_fails_every_job_and_lets_the_model_close(monkeypatch, caplog):
    monkeypatch.setattr(watchdog, "TICK_S", 0.005)
    pooler = FakePooler(gated=True)
    pooler.ops_started = itertools.count().__next__
    model = LoadedPooler("fake", pooler)
    stuck = submit(model, ["stuck"])
    pooler.entered.acquire()
    waiting = submit(model, ["waiting"])
    time.sleep(2 * watchdog.OP_TICKS * watchdog.TICK_S)
    assert model.alive  # A pass that starts ops is only long.

    pooler.ops_started = lambda: 0
    for future in (stuck, waiting):
        with pytest.raises(EngineError, match="has hung"):
            future.result(timeout=60)
    assert not model.alive
    assert "fake_pooler.py" in caplog.text
    model.close()
    pooler.allow_all()
    wait_until(lambda: pooler.closed)
    assert "died" not in caplog.text


def test_an_idle_model_has_not_hung(monkeypatch):
    monkeypatch.setattr(watchdog, "TICK_S", 0.005)
    model = LoadedPooler("fake", FakePooler())
    submit(model, ["a"]).result()
    time.sleep(2 * watchdog.OP_TICKS * watchdog.TICK_S)
    assert model.alive
    model.close()


@pytest.mark.parametrize("seed", range(5))
def test_the_oldest_job_is_in_every_other_pass_and_passes_keep_to_the_budget(seed):
    rng = random.Random(seed)
    scheduler = PoolingScheduler(FakePooler().info)
    scheduler.jobs.append(QueuedTexts([50] * 1000))
    passed_over = 0
    for _ in range(300):
        for _ in range(rng.randint(1, 4)):
            lengths = [rng.choice([1, 9, 80, 300]) for _ in range(rng.choice([1, 1, 2, 20]))]
            scheduler.jobs.append(QueuedTexts(lengths))
        plan = scheduler.plan(256)
        assert sum(job.tokens(n) for job, n in plan) <= 256 or [n for _, n in plan] == [1]
        passed_over = 0 if scheduler.jobs[0] in dict(plan) else passed_over + 1
        assert passed_over <= 1
        for job, count in plan:
            assert 0 < count <= job.texts_left
            job.computed += count
        scheduler.jobs = [job for job in scheduler.jobs if job.texts_left]


def test_passes_follow_the_measured_rate():
    scheduler = PoolingScheduler(FakePooler().info)
    for _ in range(30):
        scheduler.observe(1000, 0.05)
        scheduler.observe(5, 1.0)  # A query's pass, which says nothing of the rate.
    assert scheduler.budget(short=False).tokens == pytest.approx(20_000 * 0.08, rel=0.01)
    assert scheduler.budget(short=True).tokens < 500
