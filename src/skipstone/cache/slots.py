"""Which slots hold recurrent states: those of sequences, and snapshots for the prefix cache."""

from collections import Counter, OrderedDict
from collections.abc import Iterable


class SlotPool:
    """Reference-counted slots. A snapshot is filed under the cached page at whose end it stands."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.snapshots: dict[int, int] = {}  # From a page to its slot.
        self._pages: dict[int, int] = {}  # And back.
        self._holders = [0] * count
        self._free = list(reversed(range(count)))  # A stack, so untouched memory stays untouched.
        self._idle: OrderedDict[int, None] = OrderedDict()  # Unheld snapshots; least recent first.

    @property
    def spare(self) -> int:
        return len(self._free) + len(self._idle)

    @property
    def idle(self) -> int:
        return len(self._idle)

    def is_shared(self, slot: int) -> bool:
        return self._holders[slot] > 1

    def is_private(self, slot: int) -> bool:
        return self._holders[slot] == 1 and slot not in self._pages

    def allocate(self) -> int:
        """There must be a spare one."""
        if not self._free:
            self.unfile(next(iter(self._idle)))
        return self.hold(self._free.pop())

    def hold(self, slot: int) -> int:
        self._holders[slot] += 1
        self._idle.pop(slot, None)
        return slot

    def release(self, slot: int) -> None:
        self._holders[slot] -= 1
        if self._holders[slot]:
            return
        if slot in self._pages:
            self._idle[slot] = None
        else:
            self._free.append(slot)

    def file(self, slot: int, page: int) -> bool:
        """Keep a private slot as the page's snapshot, unless it has one."""
        if page in self.snapshots:
            return False
        self.snapshots[page], self._pages[slot] = slot, page
        return True

    def unfile(self, slot: int) -> None:
        del self.snapshots[self._pages.pop(slot)]
        if not self._holders[slot]:
            del self._idle[slot]
            self._free.append(slot)

    def rules(self, holds: Iterable[int]) -> dict[str, bool]:
        """What must be true, given every hold that there is."""
        held = Counter(holds)
        return {
            "each slot is used, cached or free": (
                sorted([*held, *self._idle, *self._free]) == list(range(self.count))
            ),
            "slots' reference counts match holders": (
                self._holders == [held[slot] for slot in range(self.count)]
            ),
            "the idle slots are the unheld snapshots": (
                self._idle.keys() == self._pages.keys() - held.keys()
                and self._pages == {slot: page for page, slot in self.snapshots.items()}
            ),
        }
