import random

import pytest

from skipstone.cache.pages import PagedStore
from skipstone.types import CacheKey

SIZE = 4


class Pool:
    """A store with real contents: each slot holds the salt and whole prefix that produced it."""

    def __init__(self, pages, prefix_cache=True):
        self.slots = [[None] * SIZE for _ in range(pages)]
        self.store = PagedStore(pages, SIZE, self.copy, prefix_cache)

    def copy(self, source, target):
        self.slots[target] = self.slots[source].copy()

    def write(self, state, tokens, start, salt=None):
        if not self.store.reserve(state, len(tokens)):
            return False
        for at in range(start, len(tokens)):
            self.slots[self.store.pages(state)[at // SIZE]][at % SIZE] = (salt, tokens[: at + 1])
        return True

    def holds(self, state, tokens, salt=None):
        held = [slot for page in self.store.pages(state) for slot in self.slots[page]]
        return held[: len(tokens)] == [(salt, tokens[: at + 1]) for at in range(len(tokens))]

    def compute(self, tokens, salt=None):
        state, cached = self.store.create(tokens, CacheKey(salt))
        assert self.write(state, tokens, cached, salt)
        self.store.commit(state, tokens, len(tokens))
        return state

    def cache(self, tokens, salt=None):
        self.store.free(self.compute(tokens, salt))

    def cached(self, tokens, salt=None):
        state, length = self.store.create(tokens, CacheKey(salt))
        self.store.free(state)
        return length


def fork_truncate_or_free(store, live, state, action, rng):
    """Does the action, and keeps each state's tokens and salt in `live` up to date."""
    tokens, salt = live[state]
    if action == "fork":
        live[store.fork(state)] = (tokens, salt)
    elif action == "truncate":
        live[state] = (tokens[: rng.randint(0, len(tokens))], salt)
        store.truncate(state, len(live[state][0]))
    else:
        store.free(state)
        del live[state]


@pytest.mark.parametrize("seed", range(30))
def test_random_use_keeps_accounts_and_contents(seed):
    rng = random.Random(seed)
    pool = Pool(rng.randint(3, 14), prefix_cache=seed % 5 > 0)
    store, live = pool.store, {}
    for _ in range(300):
        action = rng.choice(["create", "grow", "grow", "grow", "fork", "truncate", "free", "free"])
        if action == "create" or not live:
            wanted, salt = rng.choices([0, 0, 0, 1], k=rng.randint(0, 16)), rng.choice([None, "a"])
            state, length = store.create(wanted, CacheKey(salt))
            live[state] = (wanted[:length], salt)
        else:
            state = rng.choice(list(live))
            tokens, salt = live[state]
            if action == "grow":
                grown = tokens + rng.choices([0, 0, 0, 1], k=rng.randint(1, 9))
                fits, before = len(grown) <= store.room(state), store.stats()
                assert pool.write(state, grown, len(tokens), salt) == fits
                if fits:  # The rest stays behind as a tentative tail.
                    live[state] = (grown[: rng.randint(len(tokens), len(grown))], salt)
                    store.commit(state, grown, len(live[state][0]))
                else:
                    assert store.stats() == before
            else:
                fork_truncate_or_free(store, live, state, action, rng)
        store.check()
        assert all(pool.holds(state, *held) for state, held in live.items())
    for state in live:
        store.free(state)
    assert store.stats().pages_used == 0


def test_the_check_finds_a_leaked_page():
    pool = Pool(4)
    state = pool.compute([1] * 6)
    pool.store.check()
    pool.store.pages(state).pop()
    with pytest.raises(AssertionError, match="used, cached or free"):
        pool.store.check()


def test_a_hit_runs_to_the_first_token_that_differs():
    pool = Pool(8)
    pool.cache([1, 2, 3, 4, 5, 6, 7, 8, 9])
    pool.cache([1, 2, 3, 4, 5, 9, 9, 9])
    assert pool.cached([1, 2, 3, 4, 5, 6, 7, 8, 9]) == 8  # Only full pages are kept.
    assert pool.cached([1, 2, 3, 4, 5, 6, 7, 0]) == 7
    assert pool.cached([1, 2, 3, 4, 5, 9]) == 6
    assert pool.cached([1, 2, 0, 4, 5, 6, 7, 8]) == 2
    assert pool.cached([5, 6, 7, 8]) == 0


def test_salts_share_nothing():
    pool = Pool(8)
    pool.cache([1] * 8, salt="a")
    assert [pool.cached([1] * 8, salt) for salt in ("a", "b", "", None)] == [8, 0, 0, 0]


def test_eviction_takes_the_least_recent_tail_first():
    pool = Pool(4)
    old, new = [1] * 8, [2] * 8
    pool.cache(new)
    pool.cache(old)
    pool.cache(new)
    pool.compute([3] * 4)
    assert (pool.cached(old), pool.cached(new)) == (4, 8)


def test_sequences_that_compute_the_same_page_keep_one_copy():
    pool, tokens = Pool(4), [1] * 8
    states = [pool.store.create(tokens)[0] for _ in range(2)]
    for state in states:
        pool.write(state, tokens, 0)
    for state in states:
        pool.store.commit(state, tokens, 8)
    assert pool.store.stats().pages_used == 2


def test_writing_after_a_truncation_leaves_the_cached_page_intact():
    pool = Pool(3)
    state = pool.compute([1, 2, 3, 4])
    pool.store.truncate(state, 2)
    pool.write(state, [1, 2, 9], 2)
    other, length = pool.store.create([1, 2, 3, 4])
    assert length == 4
    assert pool.holds(other, [1, 2, 3, 4])
    assert pool.holds(state, [1, 2, 9])


def test_a_sequence_as_long_as_the_pool_needs_no_spare_page_for_a_copy():
    pool = Pool(2)
    pool.cache([1] * 8)
    tokens = [1] * 7 + [2]
    assert pool.holds(pool.compute(tokens), tokens)


def test_the_page_freed_last_is_used_first():
    pool = Pool(100, prefix_cache=False)
    for token in range(50):
        pool.cache([token] * 8)
    assert sum(page[0] is not None for page in pool.slots) == 2
