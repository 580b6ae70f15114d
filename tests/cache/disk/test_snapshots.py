"""A recurrent store with the folder, on a back end whose state is the tokens that it has seen."""

import random
from contextlib import closing

import numpy as np
import pytest

from skipstone.cache.disk.folder import PrefixFolder
from skipstone.cache.disk.tier import DiskTier
from tests.cache.disk.fakes import Gate, files
from tests.cache.test_pages import SIZE
from tests.cache.test_recurrent import Machine

VALUES = [None]  # What the numbers in every machine's memory stand for.
PROMPT = list(range(100))


class Numbered:
    """A list of Python values that has bytes."""

    def __init__(self, length):
        self.numbers = np.zeros(length, np.int64)

    def __getitem__(self, index):
        return VALUES[self.numbers[index]]

    def __setitem__(self, index, value):
        self.numbers[index] = len(VALUES)
        VALUES.append(value)


class DiskMachine(Machine):
    def __init__(self, path, pages=200, slots=20):
        super().__init__(pages, slots)
        self.slots, self.states = [Numbered(SIZE) for _ in range(pages)], Numbered(slots)
        self.store.keep_on_disk(DiskTier(PrefixFolder(path, 10**9), self, "model", SIZE))

    def copy(self, source, target):
        self.slots[target].numbers[:] = self.slots[source].numbers

    def page(self, page):
        return [self.slots[page].numbers.view(np.uint8)]

    def snapshot(self, slot):
        return [self.states.numbers[slot : slot + 1].view(np.uint8)]

    def on_page_restored(self, page):
        pass

    def reply(self, prompt, reply=(), wait=True):
        state, _ = self.store.create(prompt[:-1])
        assert self.store.reserve(state, len(prompt))
        self.store.restore(state, prompt[:-1])
        while wait and self.store.restore_status(state) == "reading":
            self.store.wait_for_restore()
        self.store.free(state)
        state, cached = self.store.create(prompt[:-1])
        assert self.holds(state, prompt[:cached])
        self.store.free(state)
        return super().reply(prompt, list(reply))

    def close(self):
        self.store.disk.close()


def after_start(path, prompt, reply=(), **sizes):
    with closing(DiskMachine(path, **sizes)) as machine:
        cached = machine.reply(prompt, reply)
        assert not machine.replayed
        return cached


@pytest.mark.parametrize("slots", [1, 20])
def test_a_hit_ends_at_the_last_stored_snapshot(tmp_path, slots):
    after_start(tmp_path, PROMPT)
    assert after_start(tmp_path, PROMPT, slots=slots) == 96
    assert after_start(tmp_path, [*PROMPT[:95], 0], slots=slots) == 88
    assert after_start(tmp_path, [*PROMPT[:60], *[0] * 20], slots=slots) == 32


def test_a_restore_may_overwrite_a_snapshot_that_it_took_over(tmp_path):
    after_start(tmp_path, PROMPT)
    with closing(DiskMachine(tmp_path, slots=1)) as machine:
        assert [machine.reply(PROMPT[:length]) for length in (33, 100, 33)] == [32, 96, 32]


def test_a_snapshot_is_made_where_a_prompt_leaves_those_on_disk(tmp_path):
    after_start(tmp_path, PROMPT)
    hits = [after_start(tmp_path, [*PROMPT[:50], *[token] * 30]) for token in (0, 1)]
    assert hits == [32, 48]


def test_only_the_last_of_a_replys_snapshots_is_written(tmp_path):
    after_start(tmp_path, PROMPT[:20], PROMPT[20:])
    assert [file.stem.partition("-")[2] for file in files(tmp_path, "snapshot")] == ["2", "24"]
    assert after_start(tmp_path, [*PROMPT, 0, 0]) == 96


def test_a_damaged_snapshot_gives_way_to_an_earlier_one_and_is_written_again(tmp_path):
    after_start(tmp_path, PROMPT)
    last = files(tmp_path, "snapshot")[-1]
    last.write_bytes(last.read_bytes()[:-1])
    assert [after_start(tmp_path, PROMPT) for _ in range(2)] == [88, 96]


def test_a_snapshot_evicted_before_its_turn_is_still_written(tmp_path, monkeypatch):
    gate = Gate(monkeypatch, "tidy")
    with closing(DiskMachine(tmp_path, slots=5)) as machine:
        for first in (0, 1, 2):
            machine.reply([first, *PROMPT[1:]])
        gate.open()
    assert after_start(tmp_path, PROMPT) == 96


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(s, marks=pytest.mark.slow) for s in range(2, 20))]
)
def test_random_use_keeps_accounts_and_contents(tmp_path, seed):
    rng, restored = random.Random(seed), 0
    for _ in range(3):
        with closing(DiskMachine(tmp_path, rng.randint(14, 30), rng.randint(1, 6))) as machine:
            for _ in range(12):
                prompt = [rng.randrange(2), *PROMPT[: rng.randint(1, 40)], rng.randrange(2)]
                machine.reply(prompt, [0] * rng.randrange(10), wait=rng.random() < 0.8)
        restored += machine.store.disk.stats.restored_tokens
    assert restored
