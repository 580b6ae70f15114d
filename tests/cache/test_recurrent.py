import random

import pytest

from skipstone.cache.recurrent import RecurrentStore
from skipstone.cache.store import Span
from skipstone.types import CacheKey
from tests.cache.test_pages import SIZE, Pool, fork_truncate_or_free

PENDING = 3


class Machine(Pool):
    """A back end whose state is the very tokens that it has taken in, beside its journal."""

    def __init__(self, pages=200, slots=20, prefix_cache=True):
        super().__init__(pages)
        self.states = [None] * slots
        self.failing = False
        self.copies = self.replayed = 0
        self.store = RecurrentStore(
            pages,
            SIZE,
            self.copy,
            prefix_cache,
            slot_count=slots,
            slot_bytes=1,
            max_pending=PENDING,
            copy_slot=self.copy_slot,
        )

    def copy_slot(self, source, target, pending):
        salt, settled, journal = self.states[source]
        self.states[target] = (salt, settled, journal[:pending])
        self.copies += 1

    def write(self, state, tokens, start, salt=None, outputs=1):
        if not super().write(state, tokens, start, salt):
            return False
        if start < len(tokens):
            if gap := self.store.replay_span(state, start):
                self.replayed += len(gap.tokens)
                self.run(gap, tokens, salt)
            self.run(Span(state, start, tokens[start:], outputs), tokens, salt)
        return True

    def run(self, span, tokens, salt):
        with self.store.forward_pass([span]) as [(slot, before, after, snapshots)]:
            if self.failing:
                self.failing, self.states[slot] = False, None
                raise MemoryError
        owner, settled, journal = self.states[slot] if before or span.start else (salt, [], [])
        seen = [*(settled if before else []), *journal[: span.start - before], *span.tokens]
        assert (owner, seen) == (salt, tokens[: span.start + len(span.tokens)])
        assert len(seen) - after <= PENDING
        for position, copy in snapshots:
            self.states[copy] = (salt, seen[:position], [])
        self.states[slot] = (salt, seen[:after], seen[after:])

    def reply(self, prompt, reply):
        """As the engine would run it. Gives the cached tokens."""
        state, cached = self.store.create(prompt[:-1])
        start = cached
        for end in range(len(prompt), len(prompt) + len(reply) + 1):
            assert self.write(state, (prompt + reply)[:end], start)
            self.store.commit(state, prompt + reply, start := end)
        self.store.free(state)
        self.store.check()
        return cached


@pytest.mark.parametrize("seed", range(40))
def test_random_use_keeps_accounts_and_states(seed):
    rng = random.Random(seed)
    machine = Machine(rng.randint(3, 40), rng.randint(1, 9), prefix_cache=seed % 5 > 0)
    store, live = machine.store, {}
    for _ in range(300):
        action = rng.choice(["create", *["grow"] * 4, "fail", "fork", "truncate", "free", "free"])
        if action == "create" or not live:
            wanted, salt = rng.choices([0] * 9 + [1], k=rng.randint(0, 24)), rng.choice([None, "a"])
            state, length = store.create(wanted, CacheKey(salt))
            live[state] = (wanted[:length], salt)
        else:
            state = rng.choice(list(live))
            tokens, salt = live[state]
            if action in ("grow", "fail"):
                more = rng.choices([0] * 9 + [1], k=rng.randint(1, 9))
                grown, outputs = tokens + more, rng.randint(0, len(more))
                fits, before = len(grown) <= store.room(state), store.stats()
                if fits and action == "fail":
                    machine.failing = True
                    with pytest.raises(MemoryError):
                        machine.write(state, grown, len(tokens), salt, outputs)
                assert machine.write(state, grown, len(tokens), salt, outputs) == fits
                if not fits:
                    assert store.stats() == before
                else:
                    live[state] = (grown[: rng.randint(len(tokens), len(grown))], salt)
                    store.commit(state, grown, len(live[state][0]))
            else:
                fork_truncate_or_free(store, live, state, action, rng)
        store.check()
        assert all(machine.holds(state, *held) for state, held in live.items())
    for state in live:
        store.free(state)
    assert store.stats().pages_used == store.stats().state_bytes_used == 0


def test_the_check_finds_a_leaked_slot():
    machine = Machine()
    machine.store._slots.allocate()
    with pytest.raises(AssertionError, match="each slot is used, cached or free"):
        machine.store.check()


def test_rejected_guesses_cost_no_copy_and_no_replay():
    machine, tokens = Machine(prefix_cache=False), [1] * 10
    state = machine.compute(tokens)
    for kept in [0, 1, 2, 3] * 5:
        start = len(tokens)
        machine.write(state, [*tokens, 2, 3, 4, 5], start, outputs=4)
        tokens += [2, 3, 4, 5][: 1 + kept]
        machine.store.commit(state, tokens, len(tokens))
        machine.store.truncate(state, len(tokens))
    assert machine.copies == machine.replayed == 0


def test_going_further_back_replays_from_the_last_snapshot():
    machine, tokens = Machine(), list(range(50))
    state = machine.compute(tokens)
    machine.store.truncate(state, 43)
    machine.write(state, [*tokens[:43], 0], 43)
    assert machine.replayed == 3


def test_the_next_turn_hits_whether_or_not_it_repeats_the_last_reply():
    machine, prompt, reply = Machine(), list(range(30)), [7] * 21
    machine.reply(prompt, reply)
    assert machine.store.stats().state_bytes_cached == 2, "a reply keeps only its last snapshot"
    assert machine.reply([*prompt, *reply, 1, 2, 3], []) == 48
    assert machine.reply([*prompt[:-4], *reply, 1, 2, 3], []) == 20


def test_a_shared_prefix_hits_at_a_periodic_snapshot_and_then_where_the_prompts_diverge():
    machine, system = Machine(), list(range(90))
    hits = [machine.reply([*system, *[100 + n] * 20], [1]) for n in range(3)]
    assert hits == [0, 64, 88]


def test_a_long_prompt_takes_few_snapshots():
    machine = Machine(pages=1000, slots=100)
    machine.reply(list(range(3900)), [])
    assert 5 <= machine.store.stats().state_bytes_cached <= 10


def test_a_snapshot_goes_with_its_page():
    machine = Machine(pages=8)
    machine.reply([1] * 30, [])
    assert machine.store.stats().state_bytes_cached
    machine.store.reserve(machine.store.create()[0], 8 * SIZE)
    assert not machine.store.stats().state_bytes_cached


def test_the_last_slot_is_taken_from_the_cache_and_given_back_unused():
    machine, tokens = Machine(slots=2), [1] * 30
    machine.reply(tokens, [])
    machine.compute([2])
    for _ in range(2):
        state, cached = machine.store.create(tokens)
        assert cached == 20
        assert machine.store.reserve(state, 30)
        assert not machine.store.reserve(machine.store.create()[0], 1)
        machine.store.free(state)
