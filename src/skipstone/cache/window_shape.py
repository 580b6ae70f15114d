"""A sliding window in pages: how many a sequence needs, and which of them stay cached."""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import ClassVar

_TAIL_SHARE = 1 / 20  # Of a prompt, if that is more than `tail_pages`.
# One window in every 8 stays cached, but no more often than once in so many pages.
_WINDOWS_PER_INTERVAL, _MIN_INTERVAL_PAGES = 8, 32


@dataclass(frozen=True)
class WindowShape:
    window: int  # The positions that a query sees, its own included.
    page_size: int

    # A sequence holds this many pages behind its window, so a short rollback recomputes nothing.
    rollback_pages: ClassVar[int] = 2
    span_pages: ClassVar[int] = 8  # The longest span of one pass. A longer one runs in parts.
    min_tail_pages: ClassVar[int] = 12

    @cached_property
    def pages_behind(self) -> int:
        """How many pages before its own a position may see."""
        return -(-(self.window - 1) // self.page_size)

    @cached_property
    def held_behind(self) -> int:
        return self.pages_behind + self.rollback_pages

    @cached_property
    def max_span(self) -> int:
        return self.span_pages * self.page_size

    @cached_property
    def quota(self) -> int:
        """The window pages that are enough to run one sequence of any length."""
        return self.held_behind + self.span_pages + 1

    @cached_property
    def tail_pages(self) -> int:
        """A later prompt hits if it diverges this near to a prompt's end."""
        return max(self.min_tail_pages, self.pages_behind // 4)

    @cached_property
    def pages_for_chat(self) -> int:
        """Enough to keep a prompt's end as well, however long the reply is."""
        return self.quota + self.pages_behind + self.tail_pages


class Keep(IntEnum):
    """Why a window page is cached, which decides what drops it besides eviction."""

    NO = 0
    # The end of a prompt that continues a cached one. The chat's next turn drops it.
    TURN = 1
    # The end of a prompt that diverged from a cached one. Templates keep reasoning through a run of
    # tool calls and then drop it, so this stays until a later turn diverges too.
    BRANCH = 2
    # Other chats may start here: the end of a prompt that was mostly new, a point at which a prompt
    # diverged and found no window, or a periodic one.
    SHARED = 3


@dataclass(frozen=True)
class KeptWindows:
    """The window pages that a sequence leaves cached as it moves on, besides its last window."""

    ranges: tuple[tuple[range, Keep], ...] = ()
    drops: Keep = Keep.SHARED  # Elsewhere it drops what is cached for this reason, or a lesser one.
    periodic: range = range(0)  # Of a page's index modulo `periodic.stop`.

    @classmethod
    def for_prompt(
        cls, shape: WindowShape, length: int, matched: int, hit: int, diverges: bool
    ) -> "KeptWindows":
        """Of the prompt's tokens, `matched` are in cached pages, and `hit` also have a window."""
        size, behind = shape.page_size, shape.pages_behind
        drops = Keep.BRANCH if diverges else Keep.TURN
        last = length // size
        tail_start = last - max(shape.tail_pages, int(last * _TAIL_SHARE))
        tail = range(max(hit // size, tail_start) - behind, last + 1)
        ranges = [(tail, Keep.SHARED if 2 * hit < length else drops)]
        if hit < matched:
            ranges.insert(0, (range(matched // size - behind, matched // size + 1), Keep.SHARED))
        interval = max(_MIN_INTERVAL_PAGES, _WINDOWS_PER_INTERVAL * behind)
        return cls(tuple(ranges), drops, range(interval - behind, interval))

    def reason(self, index: int) -> Keep:
        if self.periodic and index % self.periodic.stop in self.periodic:
            return Keep.SHARED
        return next((keep for pages, keep in self.ranges if index in pages), Keep.NO)
