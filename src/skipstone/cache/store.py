"""The KV cache, as the engine sees it: one state for each sequence, owned by the back end."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NewType, Protocol, TypeAlias

from skipstone.cache.images import ImageRun
from skipstone.types import DEFAULT_CACHE_KEY, CacheKey

StateId = NewType("StateId", int)
# "overtaken": it was stopped because another restore brought in some of the same pages.
RestoreStatus: TypeAlias = Literal["reading", "done", "overtaken"]


@dataclass(frozen=True, slots=True)
class Span:
    """One sequence's share of a pass."""

    state: StateId  # Holds positions below `start`, and has room reserved for `tokens`.
    start: int
    tokens: Sequence[int]
    outputs: int  # How many of the last rows need logits; from 0 to `len(tokens)`.
    # If the span ends in a draft tree: each node's parent among the nodes, which comes before it,
    # or -1 for the token before them all. Nodes are stored one after another, as a chain's tokens
    # are, but each has the position of its depth and sees only its ancestors among them. A drafter
    # may grow a tree over several passes, so the first nodes may lie before `start`.
    parents: Sequence[int] = ()

    @property
    def tree_start(self) -> int:
        """Where the tree's first node is stored."""
        return self.start + len(self.tokens) - len(self.parents)

    def positions(self) -> list[int]:
        """One for each token."""
        first = self.tree_start
        nodes: list[int] = []
        for parent in self.parents:
            nodes.append(first if parent < 0 else nodes[parent] + 1)
        return [*range(self.start, first), *nodes[max(0, self.start - first) :]]


@dataclass(kw_only=True)
class DiskStats:
    """The prefix cache's folder. The disk's threads keep it current while the engine is idle."""

    limit_bytes: int
    used_bytes: int = 0  # By every process that shares the folder, as far as this one has seen.
    # The rest count what this process has done.
    restored_tokens: int = 0
    written_bytes: int = 0
    evicted_bytes: int = 0
    damaged_files: int = 0  # Found by a restore, which took them as misses.
    skipped_files: int = 0  # Not written, for want of room or because the disk failed or lagged.


@dataclass(frozen=True)
class WindowStats:
    """The sliding layers' own pool. Its pages fall in the same three groups as the others."""

    pages_used: int = 0
    pages_cached: int = 0
    pages_free: int = 0

    @property
    def usage(self) -> float:
        return self.pages_used / max(1, self.pages_used + self.pages_cached + self.pages_free)


@dataclass
class StoreStats:
    """Every page is in exactly one of the three groups."""

    pages_used: int  # Held by a sequence.
    pages_cached: int  # Held only by the prefix cache, and evicted on demand.
    pages_free: int
    page_size: int  # In tokens.
    # The same first two groups for recurrent layers' states, which lie outside the pages.
    state_bytes_used: int = 0
    state_bytes_cached: int = 0
    windows: WindowStats = WindowStats()  # Empty if every layer is kept in the pages.
    disk: DiskStats | None = None

    @property
    def pages_total(self) -> int:
        return self.pages_used + self.pages_cached + self.pages_free


class StateStore(Protocol):
    """Sequences' state: create, reserve, commit, fork, truncate and free.

    A state has a committed length. A pass writes positions beyond it, which stay tentative until
    `commit`. Attention keeps every position, so it commits by moving a counter. For recurrent
    layers see recurrent.py, and for sliding windows, windows.py.
    """

    def create(
        self,
        tokens: Sequence[int] = (),
        key: CacheKey = DEFAULT_CACHE_KEY,
        images: Sequence[ImageRun] = (),
    ) -> tuple[StateId, int]:
        """A new state that holds the longest cached prefix of `tokens`, and that prefix's length.

        Only states with the same key share prefixes. `images` are all of the prompt's. The state
        and its forks keep them, and a pass finds them there.
        """

    def room(self, state: StateId) -> int:
        """The greatest length that `reserve` would grant now."""

    def reserve(self, state: StateId, length: int) -> bool:
        """Let a pass write the uncommitted positions below `length`; or change nothing and fail.

        A `fork` or `truncate` of the state ends the reservation.
        """

    def restore(self, state: StateId, tokens: Sequence[int]) -> bool:
        """Start to read more of the prefix of `tokens` from disk. False if there can be no more.

        The state must be fresh from `create`, with room reserved for `tokens`. From here on it can
        only be freed, which puts what has been read in the prefix cache for the next `create`.
        """

    def restore_status(self, state: StateId) -> RestoreStatus: ...

    def wait_for_restore(self) -> None:
        """Sleep until a restore ends, but only briefly."""

    def commit(self, state: StateId, tokens: Sequence[int], length: int) -> None:
        """Declare that the positions below `length` hold those of `tokens`, and may be reused."""

    def fork(self, state: StateId) -> StateId:
        """A state with the same committed positions. Neither sees the other's later writes."""

    def truncate(self, state: StateId, length: int) -> None:
        """Drop all positions from `length` on, which is at most the committed length."""

    def free(self, state: StateId) -> None: ...

    def stats(self) -> StoreStats: ...
