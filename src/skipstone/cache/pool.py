"""Reference counts and LRU eviction, for KV pages, recurrent states and window pages."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Iterable


class BlockPool:
    """Each block is used, cached or free. `indexed` is a live view of the prefix cache's blocks."""

    def __init__(self, count: int, indexed: Collection[int]) -> None:
        self.count = count
        self.ref_counts = [0] * count
        # A stack: reusing the block freed last leaves untouched memory untouched.
        self.free = list(reversed(range(count)))
        self.cached: OrderedDict[int, None] = OrderedDict()  # Indexed but unused; oldest first.
        self._indexed = indexed

    @property
    def available(self) -> int:
        return len(self.free) + len(self.cached)

    def allocate(self) -> int:
        """An available block. If it is still indexed, the caller must take it out of the index."""
        block = self.free.pop() if self.free else self.cached.popitem(last=False)[0]
        self.ref_counts[block] = 1
        return block

    def retain(self, block: int) -> None:
        self.ref_counts[block] += 1
        self.cached.pop(block, None)

    def release(self, block: int) -> None:
        self.ref_counts[block] -= 1
        if self.ref_counts[block]:
            return
        if block in self._indexed:
            self.cached[block] = None
        else:
            self.free.append(block)

    def invariants(self, noun: str, references: Iterable[int]) -> dict[str, bool]:
        """What must be true, given every reference that there is."""
        used, blocks = Counter(references), list(range(self.count))
        counts = [used[block] for block in blocks]
        return {
            f"each {noun} is used, cached or free": (
                sorted([*used, *self.cached, *self.free]) == blocks
            ),
            f"{noun}s have the right reference counts": self.ref_counts == counts,
            f"the cached {noun}s are indexed and unused": (
                self.cached.keys() == set(self._indexed) - used.keys()
            ),
        }


class SlotPool(BlockPool):
    """A slot holds a sequence's recurrent state, or a snapshot of one at a cached page's end.

    Window pages are slots too, each the snapshot of the page that it is attached to.
    """

    def __init__(self, count: int) -> None:
        # Is given the page of each snapshot that is removed, while the slot is still intact.
        self.on_remove: Callable[[int], None] = lambda _page: None
        self.snapshots: dict[int, int] = {}  # From a page to its slot.
        self.pages: dict[int, int] = {}  # And back.
        super().__init__(count, self.pages)

    def is_private(self, slot: int) -> bool:
        return self.ref_counts[slot] == 1 and slot not in self.pages

    def allocate(self) -> int:
        if (slot := super().allocate()) in self.pages:
            self.remove_snapshot(slot)
        return slot

    def add_snapshot(self, slot: int, page: int) -> bool:
        """Keep a private slot as the page's snapshot, unless the page has one."""
        if page in self.snapshots:
            return False
        self.snapshots[page], self.pages[slot] = slot, page
        return True

    def remove_snapshot(self, slot: int) -> None:
        self.on_remove(self.pages[slot])
        del self.snapshots[self.pages.pop(slot)]
        if not self.ref_counts[slot]:
            del self.cached[slot]
            self.free.append(slot)
