"""The store of a model that has recurrent layers beside its attention.

A recurrent state cannot be truncated as keys and values can. Three things make up for that:

- It commits late. The rows that a pass samples from stay pending, as inputs in a *journal* beside
  the state, and the next pass applies those that were accepted.
- The prefix cache keeps snapshots at the ends of some pages, and a hit ends at the last of them.
- To go further back, a state is recomputed from a snapshot or from the start.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from skipstone.cache.disk.reader import Restore
from skipstone.cache.disk.tier import DiskTier
from skipstone.cache.images import ImageRun
from skipstone.cache.pages import PagedStore
from skipstone.cache.pool import SlotPool
from skipstone.cache.store import Span, StateId, StoreStats
from skipstone.types import DEFAULT_CACHE_KEY, CacheKey

# A chat's next turn may drop the prompt's last tokens, such as an empty reasoning block.
_UNSTABLE_TOKENS = 8
_MIN_INTERVAL_PAGES, _MAX_PERIODIC_SNAPSHOTS = 8, 8


class SlotUpdate(NamedTuple):
    """What a pass does with a sequence's slot."""

    slot: int
    before: int  # Positions applied to the state. The journal runs from there to the span's start.
    after: int  # The same after the pass, when the journal runs to the span's end.
    snapshots: Sequence[tuple[int, int]]  # (position, slot), ascending: copies to make on the way.


@dataclass(slots=True)
class _RecurrentState:
    tokens: list[int]  # Of every position that has been run, committed or not.
    slot: int | None = None
    applied: int = 0  # Positions applied to the slot's state.
    journal_end: int = 0  # `applied` plus the rows of the journal.
    cached_length: int = 0  # What `create` found for it.
    snapshot_at: Sequence[int] = ()  # Where its prompt is worth a snapshot; ascending.
    # (position, slot) of snapshots that have been written, and wait for their page's commit.
    uncommitted: list[tuple[int, int]] = field(default_factory=list)
    rolling_page: int | None = None  # The page of its latest snapshot past `snapshot_at`.


class RecurrentStore(PagedStore):
    """Pages, and a slot for each sequence. Forks share a slot until one of them reserves room.

    Before a pass, the back end runs what `replay_span` gives for each span. It runs every pass
    under `forward_pass`, which says what to do with the slots.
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
        max_pending: int,
        copy_slot: Callable[[int, int, int], None],  # From, to, and how many rows are pending.
    ) -> None:
        super().__init__(page_count, page_size, copy_page, prefix_cache)
        self.max_pending = max_pending
        self._slots = SlotPool(slot_count)
        self._slot_bytes, self._copy_slot = slot_bytes, copy_slot
        self._recurrent: dict[StateId, _RecurrentState] = {}
        self._rolling_pages: set[int] = set()  # Each snapshot here is replaced by its next.

    def keep_on_disk(self, disk: DiskTier) -> None:
        super().keep_on_disk(disk)
        self._slots.on_remove = disk.writer.release_snapshot

    def create(
        self,
        tokens: Sequence[int] = (),
        key: CacheKey = DEFAULT_CACHE_KEY,
        images: Sequence[ImageRun] = (),
    ) -> tuple[StateId, int]:
        state, matched = super().create(tokens, key, images)
        length, slot = self._last_snapshot(state, matched)
        super().truncate(state, length)
        if slot is not None:
            self._slots.retain(slot)
            self._rolling_pages.discard(self.pages(state)[-1])
        rec = self._recurrent[state] = _RecurrentState(list(tokens[:length]), slot, length, length)
        rec.cached_length, rec.snapshot_at = length, self._snapshot_positions(len(tokens), matched)
        return state, length

    def room(self, state: StateId) -> int:
        slot = self._recurrent[state].slot
        if not self._slots.available and (slot is None or self._slots.ref_counts[slot] > 1):
            return self._states[state].length
        return super().room(state)

    def reserve(self, state: StateId, length: int) -> bool:
        if not super().reserve(state, length):
            return False
        if length <= self._states[state].length:
            return True
        rec, slots = self._recurrent[state], self._slots
        if rec.slot is None:
            rec.slot = slots.allocate()
        elif slots.is_private(rec.slot):
            pass
        elif not slots.available:  # Take over the snapshot, which no other state uses.
            slots.remove_snapshot(rec.slot)
        else:
            shared, rec.slot = rec.slot, slots.allocate()
            if rec.journal_end:
                self._copy_slot(shared, rec.slot, rec.journal_end - rec.applied)
            slots.release(shared)
        return True

    def replay_span(self, state: StateId, start: int) -> Span | None:
        """The span to recompute before one from `start`, if any.

        That rewrites its pages with identical keys and values, so they may be shared ones.
        """
        rec = self._recurrent[state]
        if rec.slot is None or not self._slots.is_private(rec.slot):
            raise ValueError("a pass needs room to be reserved")
        if start > len(rec.tokens):
            raise ValueError(f"a state of {len(rec.tokens)} positions cannot go on from {start}")
        self._rewind(rec, start)
        if rec.journal_end < start:
            length, slot = self._last_snapshot(state, min(start, self._states[state].length))
            if slot is not None and length > rec.journal_end:
                self._copy_slot(slot, rec.slot, 0)
                rec.applied = rec.journal_end = length
        gap = rec.tokens[rec.journal_end :]
        return Span(state, rec.journal_end, gap, 0) if gap else None

    @contextmanager
    def forward_pass(self, spans: Sequence[Span]) -> Iterator[list[SlotUpdate]]:
        """Each span must start where its state's last one ended."""
        try:
            yield [self._begin_pass(span) for span in spans]
        except BaseException:  # The pass may have stopped halfway through the layers.
            for span in spans:
                rec = self._recurrent[span.state]
                rec.applied = rec.journal_end = 0
                self._drop_uncommitted(rec, 0)
            raise

    def commit(self, state: StateId, tokens: Sequence[int], length: int) -> None:
        super().commit(state, tokens, length)
        rec, slots = self._recurrent[state], self._slots
        while rec.uncommitted and rec.uncommitted[0][0] <= length:
            position, slot = rec.uncommitted.pop(0)
            page = self._page_before(state, position)
            if slots.add_snapshot(slot, page) and position not in rec.snapshot_at:
                if rec.rolling_page in self._rolling_pages:
                    self._drop_snapshot(rec.rolling_page)
                rec.rolling_page = page
                self._rolling_pages.add(page)
            if position in rec.snapshot_at:
                self._save_snapshot(state, position)
            slots.release(slot)

    def fork(self, state: StateId) -> StateId:
        child, rec = super().fork(state), self._recurrent[state]
        if rec.slot is not None:
            self._slots.retain(rec.slot)
        self._recurrent[child] = replace(rec, tokens=rec.tokens.copy(), uncommitted=[])
        return child

    def truncate(self, state: StateId, length: int) -> None:
        super().truncate(state, length)
        self._rewind(self._recurrent[state], length)

    def free(self, state: StateId) -> None:
        super().free(state)
        del self._recurrent[state]

    def stats(self) -> StoreStats:
        slots = self._slots
        return replace(
            super().stats(),
            state_bytes_used=(slots.count - slots.available) * self._slot_bytes,
            state_bytes_cached=len(slots.cached) * self._slot_bytes,
        )

    def _invariants(self) -> dict[str, bool]:
        recs, slots = self._recurrent.values(), self._slots
        used = [rec.slot for rec in recs if rec.slot is not None]
        used += [slot for rec in recs for _, slot in rec.uncommitted]
        return {
            **super()._invariants(),
            **slots.invariants("slot", used),
            "snapshots map both ways": slots.pages == {s: p for p, s in slots.snapshots.items()},
            "a snapshot's page is cached": slots.snapshots.keys() <= self._tree.nodes.keys(),
            "a journal fits its slot": all(
                0 <= rec.journal_end - rec.applied <= self.max_pending for rec in recs
            ),
        }

    def _prepare_restore(self, state: StateId, restore: Restore) -> None:
        slot = self._recurrent[state].slot
        assert slot is not None
        restore.ring = [slot]

    def _before_free(self, state: StateId) -> None:
        rec, slots, table = self._recurrent[state], self._slots, self._states[state]
        restored = (table.restore.snapshot_end or 0) * self.page_size if table.restore else 0
        if rec.slot is not None:
            # So a sequence that took over a snapshot, and leaves before it runs, gives it back.
            applied = restored or rec.applied
            at_page_end = 0 < applied <= table.length and not applied % self.page_size
            if self._prefix_cache and at_page_end and slots.is_private(rec.slot):
                slots.add_snapshot(rec.slot, self._page_before(state, applied))
            slots.release(rec.slot)
        if table.saved:  # A reply's snapshots replace each other, so only its last is written.
            last, _ = self._last_snapshot(state, table.length)
            self._save_snapshot(state, last, stored=last == restored)

    def _save_pages(self, disk: DiskTier, state: StateId) -> None:
        table, rec = self._states[state], self._recurrent[state]
        is_first = not table.used_at_ns
        super()._save_pages(disk, state)
        if is_first and not table.restore:
            # Of the prefix's snapshots, those that the prompt used or would have made count as
            # used. The ends of a chat's earlier turns do not, and so are evicted first.
            for position in (*rec.snapshot_at, rec.cached_length):
                if position <= rec.cached_length:
                    self._save_snapshot(state, position)

    def _save_snapshot(self, state: StateId, position: int, stored: bool = False) -> None:
        table = self._states[state]
        if self.disk and 0 < position <= table.saved * self.page_size:
            page = self._page_before(state, position)
            slot = self._slots.snapshots.get(page)
            self.disk.writer.save_snapshot(page, slot, table.used_at_ns, stored)

    def _uncache(self, page: int) -> None:
        super()._uncache(page)
        self._drop_snapshot(page)

    def _drop_snapshot(self, page: int) -> None:
        self._rolling_pages.discard(page)
        if page in self._slots.snapshots:
            self._slots.remove_snapshot(self._slots.snapshots[page])

    def _begin_pass(self, span: Span) -> SlotUpdate:
        rec, end = self._recurrent[span.state], span.start + len(span.tokens)
        assert rec.slot is not None
        assert rec.journal_end == span.start
        before, after = rec.applied, end - min(span.outputs, self.max_pending)
        snapshots = self._allocate_snapshots(span.state, before, after)
        rec.tokens[span.start : end] = span.tokens
        rec.applied, rec.journal_end = after, end
        rec.uncommitted += snapshots
        return SlotUpdate(rec.slot, before, after, snapshots)

    def _rewind(self, rec: _RecurrentState, length: int) -> None:
        del rec.tokens[length:]
        rec.journal_end = min(rec.journal_end, length)
        if length < rec.applied:
            rec.applied = rec.journal_end = 0
        self._drop_uncommitted(rec, length)

    def _drop_uncommitted(self, rec: _RecurrentState, length: int) -> None:
        while rec.uncommitted and rec.uncommitted[-1][0] > length:
            self._slots.release(rec.uncommitted.pop()[1])

    def _page_before(self, state: StateId, position: int) -> int:
        return self.pages(state)[position // self.page_size - 1]

    def _last_snapshot(self, state: StateId, length: int) -> tuple[int, int | None]:
        """Its position, which is at most `length`, and its slot."""
        pages, snapshots = self.pages(state), self._slots.snapshots
        for count in range(length // self.page_size, 0, -1):
            if pages[count - 1] in snapshots:
                return count * self.page_size, snapshots[pages[count - 1]]
        return 0, None

    def _snapshot_positions(self, length: int, matched: int) -> list[int]:
        """Where a prompt diverges from the cached ones, at intervals, and just before its end."""
        size, interval = self.page_size, _MIN_INTERVAL_PAGES
        last = max(0, length - _UNSTABLE_TOKENS) // size
        while last > interval * _MAX_PERIODIC_SNAPSHOTS:
            interval *= 2
        return sorted(size * pages for pages in {matched // size, *range(0, last, interval), last})

    def _allocate_snapshots(self, state: StateId, before: int, after: int) -> list[tuple[int, int]]:
        """Slots for each `snapshot_at` that a pass crosses, and for its last page end beyond."""
        last = after - after % self.page_size
        if last <= before or not self._prefix_cache:
            return []
        snapshot_at, slots = self._recurrent[state].snapshot_at, self._slots
        wanted = [position for position in snapshot_at if before < position <= last]
        if last > snapshot_at[-1]:
            wanted.append(last)
        return [
            (position, slots.allocate())
            for position in wanted
            if slots.available and self._page_before(state, position) not in slots.snapshots
        ]
