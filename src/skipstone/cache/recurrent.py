"""The store of a model that has recurrent layers beside its attention.

A recurrent state cannot be cut back as keys and values can. Three things make up for that:

- It commits late. The rows that a pass samples from stay pending, as inputs in a journal beside the
  state, and the next pass takes in those that were kept.
- The prefix cache keeps snapshots at the ends of some pages, and a hit ends at the last of them.
- To go further back, a state is computed again from a snapshot or from the start.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from skipstone.cache.pages import PagedStore
from skipstone.cache.slots import SlotPool
from skipstone.cache.store import Span, StateId, StoreStats
from skipstone.types import DEFAULT_CACHE_KEY, CacheKey

# A chat's next turn may drop the prompt's last tokens, such as an empty reasoning block.
_UNSURE_TOKENS = 8
# A prompt's regular snapshots are at least this many pages apart, and at most this many.
_LEAST_PAGES_APART, _MOST_REGULAR = 8, 8


class Recurrence(NamedTuple):
    """What a pass does with a sequence's slot."""

    slot: int
    before: int  # Positions that the state has taken in. The journal leads on to the span's start.
    after: int  # The same after the pass, when the journal leads on to the span's end.
    snapshots: Sequence[tuple[int, int]]  # (position, slot), ascending: copies to make on the way.


@dataclass(slots=True)
class _Memory:
    tokens: list[int]  # Of every position that has been run, committed or not.
    slot: int | None = None
    settled: int = 0  # Positions that the slot's state has taken in.
    reach: int = 0  # Those, and the rows of its journal.
    marks: Sequence[int] = ()  # Where its prompt is worth a snapshot; ascending.
    # (position, slot) of snapshots that have been written, and wait for their page's commit.
    unfiled: list[tuple[int, int]] = field(default_factory=list)
    latest: int | None = None  # The page of its last snapshot past the marks.


class RecurrentStore(PagedStore):
    """Pages, and a slot for each sequence. Forks share a slot until one of them reserves room.

    Before a pass, the back end runs what `missing` gives for each span. It runs every pass
    under `running`, which says what to do with the slots.
    """

    def __init__(
        self,
        page_count: int,
        page_size: int,
        copy_page: Callable[[int, int], None],
        prefix_cache: bool = True,
        *,
        slot_count: int,
        slot_bytes: int,
        most_pending: int,
        copy_slot: Callable[[int, int, int], None],  # From, to, and how many rows are pending.
    ) -> None:
        super().__init__(page_count, page_size, copy_page, prefix_cache)
        self.most_pending = most_pending
        self._slots, self._slot_bytes, self._copy_slot = SlotPool(slot_count), slot_bytes, copy_slot
        self._memories: dict[StateId, _Memory] = {}
        self._passing: set[int] = set()  # Pages whose snapshot its writer's next one replaces.

    def create(
        self, tokens: Sequence[int] = (), key: CacheKey = DEFAULT_CACHE_KEY
    ) -> tuple[StateId, int]:
        state, matched = super().create(tokens, key)
        length, slot = self._last_snapshot(state, matched)
        super().truncate(state, length)
        if slot is not None:
            self._slots.hold(slot)
            self._passing.discard(self.pages(state)[-1])
        marks = self._marks(len(tokens), matched)
        self._memories[state] = _Memory(list(tokens[:length]), slot, length, length, marks)
        return state, length

    def room(self, state: StateId) -> int:
        slot = self._memories[state].slot
        if not self._slots.spare and (slot is None or self._slots.is_shared(slot)):
            return self._states[state].length
        return super().room(state)

    def reserve(self, state: StateId, length: int) -> bool:
        if not super().reserve(state, length):
            return False
        if length <= self._states[state].length:
            return True
        memory, slots = self._memories[state], self._slots
        if memory.slot is None:
            memory.slot = slots.allocate()
        elif slots.is_private(memory.slot):
            pass
        elif not slots.spare:  # It alone holds a snapshot, and must not wait for a second slot.
            slots.unfile(memory.slot)
        else:
            shared, memory.slot = memory.slot, slots.allocate()
            if memory.reach:
                self._copy_slot(shared, memory.slot, memory.reach - memory.settled)
            slots.release(shared)
        return True

    def missing(self, state: StateId, start: int) -> Span | None:
        """What must be run again before a span from `start`, if anything.

        It writes the very keys and values that its pages hold, so they may be shared ones.
        """
        memory = self._memories[state]
        if memory.slot is None or not self._slots.is_private(memory.slot):
            raise ValueError("a pass needs room to be reserved")
        if start > len(memory.tokens):
            raise ValueError(f"a state of {len(memory.tokens)} positions cannot go on from {start}")
        self._cut(memory, start)
        if memory.reach < start:
            length, slot = self._last_snapshot(state, min(start, self._states[state].length))
            if slot is not None and length > memory.reach:
                self._copy_slot(slot, memory.slot, 0)
                memory.settled = memory.reach = length
        gap = memory.tokens[memory.reach :]
        return Span(state, memory.reach, gap, 0) if gap else None

    @contextmanager
    def running(self, spans: Sequence[Span]) -> Iterator[list[Recurrence]]:
        """Each span must start where its state's last one ended."""
        try:
            yield [self._begin(span) for span in spans]
        except BaseException:  # The pass may have stopped halfway through the layers.
            for span in spans:
                memory = self._memories[span.state]
                memory.settled = memory.reach = 0
                self._drop_unfiled(memory, 0)
            raise

    def commit(self, state: StateId, tokens: Sequence[int], length: int) -> None:
        super().commit(state, tokens, length)
        memory, slots = self._memories[state], self._slots
        while memory.unfiled and memory.unfiled[0][0] <= length:
            position, slot = memory.unfiled.pop(0)
            page = self._page_before(state, position)
            if slots.file(slot, page) and position not in memory.marks:
                if memory.latest in self._passing:
                    self._forget(memory.latest)
                memory.latest = page
                self._passing.add(page)
            slots.release(slot)

    def fork(self, state: StateId) -> StateId:
        child, memory = super().fork(state), self._memories[state]
        if memory.slot is not None:
            self._slots.hold(memory.slot)
        self._memories[child] = replace(memory, tokens=memory.tokens.copy(), unfiled=[])
        return child

    def truncate(self, state: StateId, length: int) -> None:
        super().truncate(state, length)
        self._cut(self._memories[state], length)

    def free(self, state: StateId) -> None:
        memory, slots = self._memories[state], self._slots
        if memory.slot is not None:
            # So a sequence that took over a snapshot, and leaves before it runs, gives it back.
            settled, committed = memory.settled, self._states[state].length
            whole = self._prefix_cache and 0 < settled <= committed and not settled % self.page_size
            if whole and slots.is_private(memory.slot):
                slots.file(memory.slot, self._page_before(state, settled))
            slots.release(memory.slot)
        super().free(state)
        del self._memories[state]

    def stats(self) -> StoreStats:
        slots = self._slots
        return replace(
            super().stats(),
            state_bytes_used=(slots.count - slots.spare) * self._slot_bytes,
            state_bytes_cached=slots.idle * self._slot_bytes,
        )

    def _rules(self) -> dict[str, bool]:
        memories = self._memories.values()
        holds = [memory.slot for memory in memories if memory.slot is not None]
        holds += [slot for memory in memories for _, slot in memory.unfiled]
        return {
            **super()._rules(),
            **self._slots.rules(holds),
            "a snapshot's page is cached": self._slots.snapshots.keys() <= self._tree.nodes.keys(),
            "a journal fits its slot": all(
                0 <= memory.reach - memory.settled <= self.most_pending for memory in memories
            ),
        }

    def _uncache(self, page: int) -> None:
        super()._uncache(page)
        self._forget(page)

    def _forget(self, page: int) -> None:
        self._passing.discard(page)
        if page in self._slots.snapshots:
            self._slots.unfile(self._slots.snapshots[page])

    def _begin(self, span: Span) -> Recurrence:
        memory, end = self._memories[span.state], span.start + len(span.tokens)
        assert memory.slot is not None
        assert memory.reach == span.start
        before, after = memory.settled, end - min(span.outputs, self.most_pending)
        snapshots = self._snapshots(span.state, before, after)
        memory.tokens[span.start : end] = span.tokens
        memory.settled, memory.reach = after, end
        memory.unfiled += snapshots
        return Recurrence(memory.slot, before, after, snapshots)

    def _cut(self, memory: _Memory, length: int) -> None:
        del memory.tokens[length:]
        memory.reach = min(memory.reach, length)
        if length < memory.settled:
            memory.settled = memory.reach = 0
        self._drop_unfiled(memory, length)

    def _drop_unfiled(self, memory: _Memory, length: int) -> None:
        while memory.unfiled and memory.unfiled[-1][0] > length:
            self._slots.release(memory.unfiled.pop()[1])

    def _page_before(self, state: StateId, position: int) -> int:
        return self.pages(state)[position // self.page_size - 1]

    def _last_snapshot(self, state: StateId, length: int) -> tuple[int, int | None]:
        """Its position, which is at most `length`, and its slot."""
        pages, snapshots = self.pages(state), self._slots.snapshots
        for count in range(length // self.page_size, 0, -1):
            if pages[count - 1] in snapshots:
                return count * self.page_size, snapshots[pages[count - 1]]
        return 0, None

    def _marks(self, length: int, matched: int) -> list[int]:
        """Where a prompt parts from the cached ones, regular places, and just before its end."""
        size, apart = self.page_size, _LEAST_PAGES_APART
        last = max(0, length - _UNSURE_TOKENS) // size
        while last > apart * _MOST_REGULAR:
            apart *= 2
        return sorted(size * pages for pages in {matched // size, *range(0, last, apart), last})

    def _snapshots(self, state: StateId, before: int, after: int) -> list[tuple[int, int]]:
        """Slots for the marks that a pass goes by, and for its last page end if it is past them."""
        last = after - after % self.page_size
        if last <= before or not self._prefix_cache:
            return []
        marks, slots = self._memories[state].marks, self._slots
        wanted = [mark for mark in marks if before < mark <= last] + [last] * (last > marks[-1])
        return [
            (position, slots.allocate())
            for position in wanted
            if slots.spare and self._page_before(state, position) not in slots.snapshots
        ]
