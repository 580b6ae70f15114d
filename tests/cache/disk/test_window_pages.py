"""A store with sliding windows and the folder, on a back end whose pages hold their prefixes."""

import random
from contextlib import closing

import numpy as np
import pytest

from skipstone.cache.disk.folder import PrefixFolder
from skipstone.cache.disk.tier import DiskTier
from tests.cache.disk.fakes import Gate, files
from tests.cache.disk.test_snapshots import Numbered
from tests.cache.test_pages import SIZE
from tests.cache.test_windows import SHAPE, Machine, text

PROMPT = text(0, 400)


class DiskMachine(Machine):
    def __init__(self, path, pages=300, slots=100):
        super().__init__(pages, slots)
        self.slots = [Numbered(SIZE) for _ in range(pages)]
        self.windows = [Numbered(SIZE) for _ in range(slots)]
        self.store.keep_on_disk(DiskTier(PrefixFolder(path, 10**9), self, "model", SIZE))

    def copy(self, source, target):
        self.slots[target].numbers[:] = self.slots[source].numbers

    def copy_slot(self, source, target):
        self.windows[target].numbers[:] = self.windows[source].numbers

    def page(self, page):
        return [self.slots[page].numbers.view(np.uint8)]

    def snapshot(self, slot):
        return [self.windows[slot].numbers.view(np.uint8)]

    def on_page_restored(self, page):
        pass

    def reply(self, prompt, reply=(), wait=True):
        state, cached = self.store.create(prompt[:-1])
        assert self.store.reserve(state, len(prompt))
        self.store.restore(state, prompt[:-1])
        self.store.check()
        while wait and self.store.restore_status(state) == "reading":
            self.store.wait_for_restore()
        self.store.free(state)
        self.store.check()
        restored = super().reply(prompt, reply)
        assert restored >= cached // SIZE * SIZE, "the scheduler counts on it"
        assert not self.replayed
        return restored

    def close(self):
        self.store.disk.close()


def after_start(path, prompt, reply=(), **sizes):
    with closing(DiskMachine(path, **sizes)) as machine:
        return machine.reply(prompt, reply)


@pytest.mark.parametrize("slots", [SHAPE.quota, 100])
def test_a_hit_ends_at_the_last_stored_window(tmp_path, slots):
    after_start(tmp_path, PROMPT, reply := text(1, 100), slots=slots)
    assert len(files(tmp_path, "snapshot")) < len(files(tmp_path)) / 2
    assert after_start(tmp_path, [*PROMPT, *reply, 0], slots=slots) == 500
    assert after_start(tmp_path, [*PROMPT[:390], 0, 0], slots=slots) == 388
    assert after_start(tmp_path, [*PROMPT[:300], 0, 0], slots=slots) == 256


def test_a_window_may_be_partly_in_memory_and_partly_on_disk(tmp_path):
    after_start(tmp_path, PROMPT)
    with closing(DiskMachine(tmp_path)) as machine:
        assert [machine.reply(PROMPT[:length]) for length in (382, 400)] == [380, 396]
        assert machine.store.disk.stats.restored_tokens == 396


def test_a_damaged_window_page_gives_way_to_an_earlier_window_and_is_written_again(tmp_path):
    after_start(tmp_path, PROMPT)
    damaged = files(tmp_path, "snapshot")[-4]
    damaged.write_bytes(damaged.read_bytes()[:-1])
    assert [after_start(tmp_path, PROMPT) for _ in range(2)] == [384, 396]


def test_a_window_evicted_before_its_turn_is_still_written(tmp_path, monkeypatch):
    gate = Gate(monkeypatch, "tidy")
    with closing(DiskMachine(tmp_path, slots=SHAPE.quota)) as machine:
        for first in (0, 1):
            machine.reply([first, *PROMPT[1:]])
        gate.open()
    assert after_start(tmp_path, PROMPT) == 396


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(s, marks=pytest.mark.slow) for s in range(2, 30))]
)
def test_random_use_keeps_accounts_and_contents(tmp_path, seed):
    rng, restored = random.Random(seed), 0
    for _ in range(3):
        sizes = rng.randint(50, 120), SHAPE.quota + rng.choice([0, 5, 40])
        with closing(DiskMachine(tmp_path, *sizes)) as machine:
            for _ in range(8):
                prompt = [rng.randrange(2), *PROMPT[: rng.randint(1, 150)], rng.randrange(2)]
                machine.reply(prompt, [0] * rng.randrange(40), wait=rng.random() < 0.8)
        restored += machine.store.disk.stats.restored_tokens
    assert restored
