"""The paged KV cache's page tables, with copy-on-write forks and prefix caching."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count

from skipstone.cache.disk.reader import Restore
from skipstone.cache.disk.tier import DiskTier
from skipstone.cache.images import ImageRun, keyed_tokens
from skipstone.cache.pool import BlockPool
from skipstone.cache.prefix_tree import PrefixTree
from skipstone.cache.store import RestoreStatus, StateId, StoreStats
from skipstone.types import DEFAULT_CACHE_KEY, CacheKey


@dataclass(slots=True)
class _PageTable:
    pages: list[int]
    length: int  # Committed positions.
    key: CacheKey
    images: Sequence[ImageRun]
    # For the prefix cache on disk.
    saved: int = 0  # How many of its pages the writer has been given.
    used_at_ns: int = 0  # The time that their files get; 0 until the first is saved.
    restore: Restore | None = None


class PagedStore:
    """A `StateStore` of reference-counted pages. The back end owns the pages' memory.

    A sequence that uses a cached page uses all the pages before it, and releases them last first.
    So the least recently used page is always a leaf of the prefix tree, and a page number can stand
    for the whole prefix that it ends.
    """

    def __init__(
        self,
        page_count: int,
        page_size: int,
        copy_page: Callable[[int, int], None],
        prefix_cache: bool = True,
    ) -> None:
        self.page_count = page_count
        self.page_size = page_size
        self._copy_page = copy_page
        self._prefix_cache = prefix_cache
        self._tree = PrefixTree()
        self._pool = BlockPool(page_count, self._tree.nodes)
        self._states: dict[StateId, _PageTable] = {}
        self._ids = count()
        self.disk: DiskTier | None = None

    def keep_on_disk(self, disk: DiskTier) -> None:
        """Call it before the first `create`, on a store that has a prefix cache."""
        self.disk = disk

    def pages(self, state: StateId) -> list[int]:
        """The page table, to read and not to keep: `reserve` and `commit` may replace entries."""
        return self._states[state].pages

    def key(self, state: StateId) -> CacheKey:
        return self._states[state].key

    def images(self, state: StateId) -> Sequence[ImageRun]:
        return self._states[state].images

    def create(
        self,
        tokens: Sequence[int] = (),
        key: CacheKey = DEFAULT_CACHE_KEY,
        images: Sequence[ImageRun] = (),
    ) -> tuple[StateId, int]:
        pages: list[int] = []
        length = 0
        while length % self.page_size == 0:  # A partial match is the last one.
            wanted = keyed_tokens(tokens, images, length, length + self.page_size)
            matched, page = self._tree.match(pages[-1] if pages else key, wanted)
            if not matched:
                break
            pages.append(page)
            length += matched
        return self._new_state(pages, length, key, images), length

    def room(self, state: StateId) -> int:
        table = self._states[state]
        available = len(self._pool.free) + len(self._pool.cached)  # Inline: it runs every token.
        index, offset = divmod(table.length, self.page_size)
        if offset and self._pool.ref_counts[table.pages[index]] > 1:
            if not available:
                return table.length
            available -= 1  # For the copy.
        return (len(table.pages) + available) * self.page_size

    def reserve(self, state: StateId, length: int) -> bool:
        table = self._states[state]
        if length <= table.length:
            return True
        if length > self.room(state):
            return False
        index, offset = divmod(table.length, self.page_size)
        if offset:
            table.pages[index] = self._writable(table.pages[index])
        while len(table.pages) * self.page_size < length:
            table.pages.append(self._allocate())
        return True

    def restore(self, state: StateId, tokens: Sequence[int]) -> bool:
        table = self._states[state]
        start, end = table.length // self.page_size, len(tokens) // self.page_size
        if not self.disk or start >= end:
            return False
        keyed = keyed_tokens(tokens, table.images, 0, len(tokens))
        table.restore = Restore(table.key, keyed, start, table.pages[:end], end=start)
        self._prepare_restore(state, table.restore)
        self.disk.reader.start(table.restore)
        return True

    def restore_status(self, state: StateId) -> RestoreStatus:
        restore = self._states[state].restore
        return self.disk.reader.status(restore) if self.disk and restore else "done"

    def wait_for_restore(self) -> None:
        if self.disk:
            self.disk.reader.wait()

    def commit(self, state: StateId, tokens: Sequence[int], length: int) -> None:
        table, size = self._states[state], self.page_size
        if not table.length <= length <= min(len(tokens), len(table.pages) * size):
            raise ValueError(f"cannot commit {length} positions of a state that has {table.length}")
        filled = range(table.length // size, length // size) if self._prefix_cache else ()
        table.length = length
        for index in filled:
            parent = table.pages[index - 1] if index else table.key
            content = keyed_tokens(tokens, table.images, index * size, (index + 1) * size)
            matched, duplicate = self._tree.match(parent, content)
            if matched < size:
                self._tree.add(parent, content, table.pages[index])
            else:  # Another sequence computed the same page; one copy serves both.
                self._merge(state, index, duplicate)
        if self.disk and table.saved < length // size:
            self._save_pages(self.disk, state)

    def fork(self, state: StateId) -> StateId:
        table = self._states[state]
        self.truncate(state, table.length)
        child = self._new_state(table.pages.copy(), table.length, table.key, table.images)
        self._states[child].saved, self._states[child].used_at_ns = table.saved, table.used_at_ns
        return child

    def truncate(self, state: StateId, length: int) -> None:
        # A last page that is shared or cached is copied by the next `reserve`, so this cannot
        # run out of pages.
        table = self._states[state]
        if not 0 <= length <= table.length:
            raise ValueError(f"cannot truncate a state of {table.length} positions to {length}")
        table.length = length
        if table.saved:
            table.saved = min(table.saved, length // self.page_size)
        while (len(table.pages) - 1) * self.page_size >= length:
            self._release(table.pages.pop())

    def free(self, state: StateId) -> None:
        self._end_restore(state)
        self._before_free(state)
        self.truncate(state, 0)
        del self._states[state]

    def stats(self) -> StoreStats:
        cached, free = len(self._pool.cached), len(self._pool.free)
        used, disk = self.page_count - cached - free, self.disk.stats if self.disk else None
        return StoreStats(used, cached, free, self.page_size, disk=disk)

    def check(self) -> None:
        """Raise AssertionError unless every invariant holds. Slow: for tests."""
        if broken := [rule for rule, holds in self._invariants().items() if not holds]:
            raise AssertionError(f"no longer true: {'; '.join(broken)}")

    def _invariants(self) -> dict[str, bool]:
        used = [page for state in self._states.values() for page in state.pages]
        tree, order = self._tree, {page: rank for rank, page in enumerate(self._pool.cached)}
        listed = {
            page: (parent, tokens) for parent, row in tree.children.items() for tokens, page in row
        }
        return {
            **self._pool.invariants("page", used),
            "the prefix tree's two maps agree": listed == tree.nodes,
            "a cached page outlives its children": all(
                parent in tree.nodes
                and order.get(page, len(order)) <= order.get(parent, len(order))
                for page, (parent, _) in tree.nodes.items()
                if isinstance(parent, int)
            ),
        }

    def _new_state(
        self, pages: list[int], length: int, key: CacheKey, images: Sequence[ImageRun]
    ) -> StateId:
        for page in pages:
            self._pool.retain(page)
        state = StateId(next(self._ids))
        self._states[state] = _PageTable(pages, length, key, images)
        return state

    def _merge(self, state: StateId, index: int, duplicate: int) -> None:
        pages = self.pages(state)
        self._pool.retain(duplicate)
        self._release(pages[index])
        pages[index] = duplicate

    def _release(self, page: int) -> None:
        self._pool.release(page)

    def _prepare_restore(self, state: StateId, restore: Restore) -> None:
        """For a subclass: say where the snapshots that go with the pages are to be read to."""

    def _on_restored(self, state: StateId, restore: Restore) -> None:
        """For a subclass: the restore has stopped, and its pages are about to be committed."""

    def _before_free(self, state: StateId) -> None:
        """For a subclass: the state has all that it will ever commit, and still holds its pages."""

    def _end_restore(self, state: StateId) -> None:
        if self.disk and (restore := self._states[state].restore):
            self.disk.reader.stop(restore)
            self._on_restored(state, restore)
            if restore.end > restore.start:
                self.commit(state, restore.tokens, restore.end * self.page_size)

    def _save_pages(self, disk: DiskTier, state: StateId) -> None:
        """Pages that were cache hits are saved too, which marks their files as used."""
        table = self._states[state]
        table.used_at_ns = table.used_at_ns or time.time_ns()
        full = table.length // self.page_size
        first_read = table.restore.start if table.restore else full
        for index in range(table.saved, full):
            page, stored = table.pages[index], index >= first_read
            disk.writer.save_page(page, *self._tree.nodes[page], table.used_at_ns, stored)
        table.saved = full

    def _writable(self, page: int) -> int:
        """Copy on write: exchange `page` for an identical one that no other state reads."""
        if self._pool.ref_counts[page] == 1:
            if page not in self._tree.nodes:
                return page
            if not self._pool.available:
                # No unused page is cached, so this one has no children. Take it over, since a
                # sequence as long as the whole pool could never get a page for the copy.
                self._uncache(page)
                return page
        copy = self._allocate()
        self._copy_page(page, copy)
        self._pool.release(page)
        return copy

    def _allocate(self) -> int:
        if (page := self._pool.allocate()) in self._tree.nodes:
            self._uncache(page)
        return page

    def _uncache(self, page: int) -> None:
        self._tree.remove(page)
        if self.disk:
            self.disk.writer.release_page(page)
