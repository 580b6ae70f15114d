"""A chat model and an embedder take turns. The fakes' passes sleep, so that they could overlap."""

import threading
import time
from contextlib import closing, contextmanager

import numpy as np
import pytest

from skipstone.engine.host import cores as cores_module
from skipstone.engine.host import thread, watchdog
from skipstone.engine.host.cores import SharedCores, Turn
from skipstone.load_options import LoadOptions
from skipstone.loaded import LoadedModel
from skipstone.pooling import worker
from skipstone.pooling.base import Slice
from skipstone.pooling.loading import load_pooler
from skipstone.pooling.requests import EmbedRequest
from skipstone.pooling.worker import LoadedPooler
from skipstone.types import Request, SamplingParams
from tests.fake_backend import FakeBackend, byte_tokenizer
from tests.fake_pooler import FakePooler
from tests.tiny_pooling import TEXTS, write_decoder_embedder, write_embedder


@pytest.fixture
def patient(monkeypatch):
    """However slow this machine is, no model starts beside another."""
    monkeypatch.setattr(thread, "_PATIENCE_S", 60.0)
    monkeypatch.setattr(worker, "_PATIENCE_S", 60.0)


@contextmanager
def models(backend, pooler):
    cores = SharedCores()
    with (
        closing(LoadedModel("chat", backend, byte_tokenizer(), cores=cores)) as chat,
        closing(LoadedPooler("embedder", pooler, cores=cores)) as embedder,
    ):
        yield chat, embedder, cores


def generate(chat, tokens, prompt=(1,)):
    return chat.submit(Request(id="", prompt=prompt, params=SamplingParams(max_tokens=tokens)))


def embed(embedder, count):
    return embedder.submit(embedder.prepare(EmbedRequest(texts=["x" * 10] * count)))


def wait_until(condition):
    while not condition():
        time.sleep(0.001)


@pytest.mark.usefixtures("patient")
def test_a_stream_and_a_bulk_both_advance_and_never_run_at_once():
    log, backend, pooler = [], FakeBackend(), FakePooler()

    def logged(name, run):
        def wrapper(work, *rest):
            log.append((name, len(work)))
            time.sleep(0.03 if name == "bulk" else 0.004)
            log.append((name, 0))
            return run(work, *rest)

        return wrapper

    backend.forward, pooler.run = logged("chat", backend.forward), logged("bulk", pooler.run)
    with models(backend, pooler) as (chat, embedder, cores):
        bulk = embed(embedder, 100_000)
        wait_until(lambda: log)
        assert sum(len(delta.token_ids) for delta in generate(chat, 30)) == 30
        passes = embedder.stats().passes
        wait_until(lambda: embedder.stats().passes > passes + 2)
        bulk.cancel()
        wait_until(lambda: cores.holder is None)
    assert [name for name, _ in log[::2]] == [name for name, _ in log[1::2]]
    starts = log[::2]
    chats = [index for index, (name, _) in enumerate(starts) if name == "chat"]
    beside = [texts for name, texts in starts[chats[0] : chats[-1]] if name == "bulk"]
    assert len(beside) >= 2
    assert max(beside) < starts[-1][1]  # Its passes are long again once the stream has ended.


@pytest.mark.usefixtures("patient")
def test_a_prompt_is_read_in_short_steps_while_an_embedder_waits():
    backend, pooler = FakeBackend(), FakePooler()
    with models(backend, pooler) as (chat, embedder, _):
        list(generate(chat, 1, [1] * 100))
        assert len(backend.passes) == 1
        bulk = embed(embedder, 100_000)
        pooler.entered.acquire()
        list(generate(chat, 1, [2] * 100))
        bulk.cancel()
    assert len(backend.passes[1][0].tokens) < 100


@pytest.mark.usefixtures("patient")
def test_waiting_for_the_cores_is_no_hang(monkeypatch):
    monkeypatch.setattr(watchdog, "TICK_S", 0.02)
    monkeypatch.setattr(watchdog, "PASS_TICKS", 20)
    monkeypatch.setattr(watchdog, "OP_TICKS", 10**6)  # The embedder's.
    pooler = FakePooler(gated=True)
    with models(FakeBackend(), pooler) as (chat, embedder, cores):
        embed(embedder, 1)
        pooler.entered.acquire()
        stream = generate(chat, 2)
        wait_until(lambda: cores.waiting)
        time.sleep(0.6)
        pooler.allow_all()
        assert sum(len(delta.token_ids) for delta in stream) == 2


def test_a_pass_that_does_not_end_stops_no_other_model(monkeypatch):
    monkeypatch.setattr(worker, "_PATIENCE_S", 0.05)
    pooler = FakePooler(gated=True)
    with models(FakeBackend(), pooler) as (chat, embedder, _):
        stuck = embed(embedder, 1)
        pooler.entered.acquire()
        assert sum(len(delta.token_ids) for delta in generate(chat, 5)) == 5
        assert not stuck.done()
        pooler.allow_all()
        assert stuck.result().shape == (1, 8)


@pytest.mark.usefixtures("patient")
def test_a_long_text_gives_way_between_its_slices_and_can_be_cancelled():
    pooler, slices = FakePooler(), []

    def endless(texts, pause):
        while True:
            slices.append(pause())
            time.sleep(0.002)

    pooler.run = endless
    with models(FakeBackend(), pooler) as (chat, embedder, cores):
        long = embed(embedder, 1)
        wait_until(lambda: slices)
        assert sum(len(delta.token_ids) for delta in generate(chat, 5)) == 5
        long.cancel()
        wait_until(lambda: cores.holder is None)
        unfinished = embed(embedder, 1)
        wait_until(lambda: cores.holder)
    assert "closed" in str(unfinished.exception())


@pytest.mark.parametrize("write", [write_embedder, write_decoder_embedder])
def test_slices_change_no_bit_and_a_pass_may_be_abandoned(write, tmp_path):
    pauses = []

    def pause():
        pauses.append(None)
        if len(pauses) == 3:
            raise InterruptedError
        return Slice(0, 5)

    with closing(load_pooler(write(tmp_path), LoadOptions(threads=2))) as pooler:
        texts = pooler.prepare(EmbedRequest(texts=TEXTS)).texts
        with pytest.raises(InterruptedError):
            pooler.run(texts, pause)
        np.testing.assert_array_equal(pooler.run(texts, pause), pooler.run(texts))
    assert len(pauses) > 6


def test_turns_go_round_in_order(monkeypatch):
    monkeypatch.setattr(cores_module, "_MAX_SLICE_S", 0)
    cores, order = SharedCores(), []
    first = Turn(cores, 60)
    first.take()

    def work(number):
        turn = Turn(cores, 60)
        for _ in range(50):
            turn.take()
            order.append(number)
        turn.release()

    threads = [threading.Thread(target=work, args=(number,)) for number in range(3)]
    for count, each in enumerate(threads, 1):
        each.start()
        wait_until(lambda count=count: len(cores.waiting) == count)
    first.release()
    for each in threads:
        each.join()
    assert order == [0, 1, 2] * 50
    assert cores.holder is None
