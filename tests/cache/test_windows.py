import random

import pytest

from skipstone.cache.store import Span
from skipstone.cache.window_shape import WindowShape
from skipstone.cache.windows import WindowStore
from skipstone.types import CacheKey
from tests.cache.test_pages import SIZE, Pool, fork_truncate_or_free

WINDOW = 8 * SIZE
SHAPE = WindowShape(WINDOW, SIZE)
TAIL = SHAPE.tail_pages * SIZE


class Machine(Pool):
    """A back end whose window pages hold, for each position, the prefix that produced it."""

    def __init__(self, pages=1000, slots=500, window=WINDOW, prefix_cache=True):
        super().__init__(pages)
        self.windows = [[None] * SIZE for _ in range(slots)]
        self.attached = [-1] * pages
        self.touched = set()  # The slots that would be resident.
        self.fail_in = None  # The number of passes before one that fails.
        self.replayed = 0
        self.store = WindowStore(
            pages,
            SIZE,
            self.copy,
            prefix_cache,
            window=window,
            slot_count=slots,
            copy_slot=self.copy_slot,
            attach=self.attached.__setitem__,
        )

    def copy_slot(self, source, target):
        self.windows[target] = self.windows[source].copy()

    def write(self, state, tokens, start, salt=None, end=None):
        """Reserves room for all of `tokens`, and runs those from `start` to `end`."""
        if not self.store.reserve(state, len(tokens)):
            return False

        def replay(span):
            assert span.tokens == tokens[span.start : span.start + len(span.tokens)]
            self.replayed += len(span.tokens)
            self.run(span, tokens, salt)

        end, step = len(tokens) if end is None else end, self.store.shape.max_span
        for at in range(start, end, step):
            span = Span(state, at, tokens[at : min(at + step, end)], 0)
            self.store.begin_pass(span, replay)
            self.run(span, tokens, salt)
        return True

    def run(self, span, tokens, salt):
        if self.fail_in is not None:
            self.fail_in = self.fail_in - 1 if self.fail_in else None
            if self.fail_in is None:
                raise MemoryError
        pages, end = self.store.pages(span.state), span.start + len(span.tokens)
        for at in range(max(0, span.start + 1 - self.store.shape.window), end):
            page, prefix = pages[at // SIZE], (salt, tokens[: at + 1])
            slot = self.attached[page]
            assert slot >= 0
            if at >= span.start:
                self.slots[page][at % SIZE] = self.windows[slot][at % SIZE] = prefix
                self.touched.add(slot)
            assert self.windows[slot][at % SIZE] == prefix

    def reply(self, prompt, reply=()):
        """As the engine would run it. Gives the cached tokens."""
        state, cached = self.store.create(prompt[:-1])
        tokens, start = [*prompt, *reply], cached
        chunks = range(cached + 4 * SIZE, len(prompt), 4 * SIZE)
        for end in (*chunks, *range(len(prompt), len(tokens) + 1)):
            assert self.write(state, tokens[: max(end, len(prompt))], start, end=end)
            self.store.commit(state, tokens, start := end)
        self.store.free(state)
        self.store.check()
        return cached


def text(seed, length):
    return [seed, *random.Random(seed).choices(range(100, 200), k=length - 1)]


@pytest.mark.parametrize(
    "seed", [*range(24), *(pytest.param(s, marks=pytest.mark.slow) for s in range(24, 120))]
)
def test_random_use_keeps_accounts_and_windows(seed):
    rng = random.Random(seed)
    shape = WindowShape(rng.choice([1, 3, 5, 9, 22]), SIZE)
    slots = shape.quota + rng.choice([0, 1, 5, 20, 60])
    machine = Machine(rng.randint(20, 150), slots, shape.window, prefix_cache=seed % 5 > 0)
    store, live = machine.store, {}

    def draw(most):
        return rng.choices([0] * 60 + [1], k=rng.randint(1, most))

    for _ in range(200):
        action = rng.choice(["create", *["grow"] * 5, "fork", "truncate", "free", "free"])
        if action == "create" or not live:
            wanted, salt = draw(120), rng.choice([None, None, "a"])
            state, length = store.create(wanted, CacheKey(salt))
            live[state] = (wanted[:length], salt)
        else:
            state = rng.choice(list(live))
            tokens, salt = live[state]
            if action == "grow":
                grown = tokens + draw(rng.choice([3, 10, 90]))
                end = rng.choice([len(grown), rng.randint(len(tokens), len(grown))])
                fits, before = len(grown) <= store.room(state), store.stats()
                assert fits or len(live) > 1 or len(grown) > store.page_count * SIZE, "deadlock"
                machine.fail_in = rng.choice([None, None, None, 0, 1, 2])
                try:
                    assert machine.write(state, grown, len(tokens), salt, end) == fits
                except MemoryError:
                    store.check()
                    if rng.random() < 0.5:
                        continue
                    assert machine.write(state, grown, len(tokens), salt, end)
                if not fits:
                    assert store.stats() == before
                else:
                    live[state] = (grown[: rng.choice([end, rng.randint(len(tokens), end)])], salt)
                    store.commit(state, grown, len(live[state][0]))
            else:
                fork_truncate_or_free(store, live, state, action, rng)
        store.check()
        assert all(machine.holds(state, *held) for state, held in live.items())
    for state in live:
        store.free(state)
    assert store.stats().pages_used == store.stats().windows.pages_used == 0


def test_the_check_finds_a_leaked_window_page():
    machine = Machine()
    machine.store._slots.allocate()
    with pytest.raises(AssertionError, match="each window page is used, cached or free"):
        machine.store.check()


@pytest.mark.parametrize("prefix_cache", [False, True])
def test_a_sequence_of_any_length_runs_in_its_quota(prefix_cache):
    machine = Machine(slots=SHAPE.quota, prefix_cache=prefix_cache)
    machine.reply(text(0, 600), text(1, 200))
    assert not machine.replayed


def test_a_long_prompt_leaves_few_window_pages():
    machine = Machine()
    machine.reply(text(0, 200))
    assert len(machine.touched) <= SHAPE.pages_behind + SHAPE.tail_pages + 2


def test_the_next_turn_hits_whether_or_not_it_repeats_the_last_reply():
    machine, prompt, reply = Machine(), text(0, 150), text(1, 90)
    machine.reply(prompt, reply)
    assert machine.reply([*prompt, *reply, 1, 2, 3]) == 240
    assert machine.reply([*prompt[:-4], 1, 2, 3]) == 146


def test_a_chat_keeps_its_first_and_last_turns_and_not_all_of_them():
    machine, chat = Machine(), text(0, 40)
    for turn in range(10):
        cached = machine.reply(chat, reply := text(turn + 1, 8))
        assert cached == (len(chat) - 12 if turn else 0)
        chat += [*reply, *text(turn, 12)]
    assert len(machine.touched) <= 10 + SHAPE.held_behind + 2 * 5 + 2
    assert machine.reply([*chat[:38], 1, 2]) == 38


def test_a_turn_hits_after_reasoning_is_dropped_from_a_run_of_tool_calls():
    machine, first = Machine(), text(0, 300)
    machine.reply(first, text(1, 20))
    question = [*first, *text(2, 60)]
    chat = question.copy()
    for call in range(4):
        machine.reply(chat, reasoning := text(10 + call, 20))
        chat += [*reasoning, *text(20 + call, 10)]
    assert machine.reply([*question, *text(3, 20)]) == len(question)


def test_a_system_prompt_hits_at_once_if_the_first_question_was_short():
    machine, system = Machine(), text(0, 150)
    machine.reply([*system, *text(1, TAIL)], text(2, 80))
    assert machine.reply([*system, *text(3, 200)]) == 150


def test_a_system_prompt_hits_at_a_periodic_window_and_then_where_the_prompts_diverge():
    machine, system = Machine(), text(0, 350)
    assert [machine.reply([*system, *text(n, 120)]) for n in (1, 2, 3)] == [0, 256, 350]


def test_forks_share_their_window():
    machine = Machine()
    state = machine.compute(tokens := text(0, 101))
    before = machine.store.stats().windows.pages_used
    for child in [machine.store.fork(state) for _ in range(5)]:
        assert machine.write(child, [*tokens, 1], 101)
    assert machine.store.stats().windows.pages_used == before + 5


def test_a_short_rollback_is_free_and_a_long_one_replays_from_a_kept_window():
    machine, tokens = Machine(), text(0, 500)
    state, _ = machine.store.create(tokens[:300])
    machine.write(state, tokens, 0)
    machine.store.commit(state, tokens, 500)
    for length, replayed in [(500 - 2 * SIZE, 0), (401, 401 - 304)]:
        machine.store.truncate(state, length)
        machine.write(state, [*tokens[:length], 0], length)
        assert machine.replayed == replayed


def test_a_window_page_goes_with_its_page():
    machine = Machine(pages=8)
    machine.reply(text(0, 30))
    assert machine.store.stats().windows.pages_cached
    machine.store.reserve(machine.store.create()[0], 8 * SIZE)
    assert not machine.store.stats().windows.pages_cached
