"""Which page of the KV cache holds which positions of which sequence, and the prefix cache."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count

from skipstone.cache.prefix_tree import PrefixTree
from skipstone.cache.store import StateId, StoreStats
from skipstone.types import DEFAULT_CACHE_KEY, CacheKey


@dataclass(slots=True)
class _State:
    pages: list[int]
    length: int  # Committed positions.
    key: CacheKey


class PagedStore:
    """A `StateStore` of reference-counted pages. It does the accounts; the back end has the bytes.

    Whoever holds a cached page holds all the pages before it, and lets go of them last first. So
    the least recently used page is always a leaf of the prefix tree, and a page number can stand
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
        self._holders = [0] * page_count
        # A stack: reusing the page freed last leaves untouched memory untouched.
        self._free = list(reversed(range(page_count)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # Cached, unheld; least recent first.
        self._tree = PrefixTree()
        self._states: dict[StateId, _State] = {}
        self._ids = count()

    def pages(self, state: StateId) -> list[int]:
        """The page table, to read and not to keep: `reserve` and `commit` may replace entries."""
        return self._states[state].pages

    def create(
        self, tokens: Sequence[int] = (), key: CacheKey = DEFAULT_CACHE_KEY
    ) -> tuple[StateId, int]:
        pages: list[int] = []
        length = 0
        while length % self.page_size == 0:  # A partial match is the last one.
            wanted = tuple(tokens[length : length + self.page_size])
            matched, page = self._tree.match(pages[-1] if pages else key, wanted)
            if not matched:
                break
            pages.append(page)
            length += matched
        return self._open(pages, length, key), length

    def room(self, state: StateId) -> int:
        held = self._states[state]
        spare = len(self._free) + len(self._idle)
        index, offset = divmod(held.length, self.page_size)
        if offset and self._holders[held.pages[index]] > 1:
            if not spare:
                return held.length
            spare -= 1  # For the copy.
        return (len(held.pages) + spare) * self.page_size

    def reserve(self, state: StateId, length: int) -> bool:
        held = self._states[state]
        if length <= held.length:
            return True
        if length > self.room(state):
            return False
        index, offset = divmod(held.length, self.page_size)
        if offset:
            held.pages[index] = self._writable(held.pages[index])
        while len(held.pages) * self.page_size < length:
            held.pages.append(self._allocate())
        return True

    def commit(self, state: StateId, tokens: Sequence[int], length: int) -> None:
        held, size = self._states[state], self.page_size
        if not held.length <= length <= min(len(tokens), len(held.pages) * size):
            raise ValueError(f"cannot commit {length} positions of a state that has {held.length}")
        filled = range(held.length // size, length // size) if self._prefix_cache else ()
        held.length = length
        for index in filled:
            parent = held.pages[index - 1] if index else held.key
            content = tuple(tokens[index * size : (index + 1) * size])
            matched, twin = self._tree.match(parent, content)
            if matched < size:
                self._tree.add(parent, content, held.pages[index])
            else:  # Another sequence computed the same page; one copy serves both.
                self._hold(twin)
                self._release(held.pages[index])
                held.pages[index] = twin

    def fork(self, state: StateId) -> StateId:
        held = self._states[state]
        self.truncate(state, held.length)
        return self._open(held.pages.copy(), held.length, held.key)

    def truncate(self, state: StateId, length: int) -> None:
        # A last page that is shared or cached is copied by the next `reserve`, so this cannot
        # run out of pages.
        held = self._states[state]
        if not 0 <= length <= held.length:
            raise ValueError(f"cannot truncate a state of {held.length} positions to {length}")
        held.length = length
        while (len(held.pages) - 1) * self.page_size >= length:
            self._release(held.pages.pop())

    def free(self, state: StateId) -> None:
        self.truncate(state, 0)
        del self._states[state]

    def stats(self) -> StoreStats:
        cached, free = len(self._idle), len(self._free)
        return StoreStats(self.page_count - cached - free, cached, free, self.page_size)

    def check(self) -> None:
        """Raise AssertionError unless the accounts add up. Slow: for tests."""
        if broken := [rule for rule, holds in self._rules().items() if not holds]:
            raise AssertionError(f"no longer true: {'; '.join(broken)}")

    def _rules(self) -> dict[str, bool]:
        held = Counter(page for state in self._states.values() for page in state.pages)
        tree, order = self._tree, {page: rank for rank, page in enumerate(self._idle)}
        listed = {page: (up, tokens) for up, row in tree.children.items() for tokens, page in row}
        return {
            "each page is used, cached or free": (
                sorted([*held, *self._idle, *self._free]) == list(range(self.page_count))
            ),
            "reference counts match holders": (
                self._holders == [held[page] for page in range(self.page_count)]
            ),
            "the idle pages are the unheld pages of the prefix tree": (
                order.keys() == tree.nodes.keys() - held.keys() and listed == tree.nodes
            ),
            "a cached page outlives its children": all(
                up in tree.nodes and order.get(page, len(order)) <= order.get(up, len(order))
                for page, (up, _) in tree.nodes.items()
                if isinstance(up, int)
            ),
        }

    def _open(self, pages: list[int], length: int, key: CacheKey) -> StateId:
        for page in pages:
            self._hold(page)
        state = StateId(next(self._ids))
        self._states[state] = _State(pages, length, key)
        return state

    def _writable(self, page: int) -> int:
        """Trade a hold on `page` for a page with the same contents that nobody else reads."""
        if self._holders[page] == 1:
            if page not in self._tree.nodes:
                return page
            if not self._free and not self._idle:
                # With nothing idle it has no children, and a sequence as long as the whole pool
                # must not wait for a spare page.
                self._uncache(page)
                return page
        copy = self._allocate()
        self._copy_page(page, copy)
        self._release(page)
        return copy

    def _allocate(self) -> int:
        if self._free:
            page = self._free.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            self._uncache(page)
        self._holders[page] = 1
        return page

    def _uncache(self, page: int) -> None:
        self._tree.remove(page)

    def _hold(self, page: int) -> None:
        self._holders[page] += 1
        self._idle.pop(page, None)

    def _release(self, page: int) -> None:
        self._holders[page] -= 1
        if self._holders[page]:
            return
        if page in self._tree.nodes:
            self._idle[page] = None
        else:
            self._free.append(page)
