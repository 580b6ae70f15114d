"""The window pages: which page each is attached to, and who may count on how many."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from skipstone.cache.pool import SlotPool
from skipstone.cache.window_shape import Keep, KeptWindows


@dataclass(eq=False, slots=True)
class Window:
    """One sequence's part of the pool."""

    kept: KeptWindows
    held: dict[int, int] = field(default_factory=dict)  # From a page's index to its slot.


class WindowPool(SlotPool):
    """A slot is a window page. It is attached to a page, as that page's snapshot, or it is free.

    A sequence with a short way to go holds a slot for each page that it has reserved. One with a
    long prompt could not, so it has a *claim* instead: it may hold that many slots at a time,
    whichever they are. The claims, and the slots that the other sequences hold, never add up to
    more than the pool. So a pass always finds its slots.
    """

    def __init__(self, count: int, attach: Callable[[int, int], None]) -> None:
        """`attach` tells the back end a page's slot, or -1."""
        super().__init__(count)
        self.claims: dict[Window, int] = {}
        self._attach = attach
        self._reasons = [Keep.NO] * count

    def add_snapshot(self, slot: int, page: int) -> bool:
        if added := super().add_snapshot(slot, page):
            self._attach(page, slot)
            self._reasons[slot] = Keep.NO
        return added

    def remove_snapshot(self, slot: int) -> None:
        self._attach(self.pages[slot], -1)
        super().remove_snapshot(slot)

    def detach(self, page: int) -> None:
        if page in self.snapshots:
            self.remove_snapshot(self.snapshots[page])

    def move(self, slot: int, page: int) -> None:
        """Attach a slot to another page, which has none, and holds the same tokens as its own."""
        old = self.pages[slot]
        self.snapshots[page], self.pages[slot] = self.snapshots.pop(old), page
        self._attach(old, -1)
        self._attach(page, slot)

    def budget(self, window: Window) -> tuple[int, set[int]]:
        """How many slots the sequence could have for itself, and those of them that it holds now.

        A slot that only sequences with claims hold counts too, since their claims cover it.
        """
        holders = {window, *self.claims}
        counts = Counter(slot for holder in holders for slot in holder.held.values())
        covered = {slot for slot, count in counts.items() if count == self.ref_counts[slot]}
        claimed = sum(self.claims.values()) - self.claims.get(window, 0)
        return self.available + len(covered) - claimed, covered

    def hold(self, window: Window, pages: list[int], wanted: range) -> None:
        """Hold the slots that are attached to the wanted pages, and no others."""
        for index in wanted:
            if index not in window.held and (slot := self.snapshots.get(pages[index])) is not None:
                self.retain(slot)
                window.held[index] = slot
        for index in sorted(window.held.keys() - wanted):
            self.leave(window, index, self.let_go(window, index))

    def fill(self, window: Window, pages: list[int], wanted: range) -> list[int]:
        """After `hold`, attach and hold a new slot wherever there is none. Gives those indices."""
        missing = [index for index in wanted if index not in window.held]
        for index in missing:
            window.held[index] = slot = self.allocate()
            self.add_snapshot(slot, pages[index])
        return missing

    def let_go(self, window: Window, index: int) -> int:
        """Release a slot, which stays attached."""
        slot = window.held.pop(index)
        self._reasons[slot] = max(self._reasons[slot], window.kept.reason(index))
        self.release(slot)
        return slot

    def leave(self, window: Window, index: int, slot: int) -> None:
        """The sequence has moved past this slot, so free it unless it has some use."""
        unused = not self.ref_counts[slot] and not window.kept.reason(index)
        if unused and self._reasons[slot] <= window.kept.drops:
            self.remove_snapshot(slot)
