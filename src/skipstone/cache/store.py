"""The KV cache, as the engine sees it: one state for each sequence, owned by the back end."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NewType, Protocol

from skipstone.types import DEFAULT_CACHE_KEY, CacheKey

StateId = NewType("StateId", int)


@dataclass(frozen=True, slots=True)
class Span:
    """One sequence's share of a pass."""

    state: StateId  # Holds positions below `start`, and has room reserved for `tokens`.
    start: int
    tokens: Sequence[int]
    outputs: int  # How many of the last rows need logits; from 0 to `len(tokens)`.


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


class StateStore(Protocol):
    """Sequences' state: create, reserve, commit, fork, truncate and free.

    A state has a committed length. A pass writes positions beyond it, which stay tentative until
    `commit`. Attention keeps every position, so it commits by moving a counter. For recurrent
    layers, see recurrent.py.
    """

    def create(
        self, tokens: Sequence[int] = (), key: CacheKey = DEFAULT_CACHE_KEY
    ) -> tuple[StateId, int]:
        """A new state that holds the longest cached prefix of `tokens`, and that prefix's length.

        Only states with the same key share prefixes.
        """

    def room(self, state: StateId) -> int:
        """The greatest length that `reserve` would grant now."""

    def reserve(self, state: StateId, length: int) -> bool:
        """Let a pass write the uncommitted positions below `length`; or change nothing and fail.

        A `fork` or `truncate` of the state ends the reservation.
        """

    def commit(self, state: StateId, tokens: Sequence[int], length: int) -> None:
        """Declare that the positions below `length` hold those of `tokens`, and may be reused."""

    def fork(self, state: StateId) -> StateId:
        """A state with the same committed positions. Neither sees the other's later writes."""

    def truncate(self, state: StateId, length: int) -> None:
        """Drop all positions from `length` on, which is at most the committed length."""

    def free(self, state: StateId) -> None: ...

    def stats(self) -> StoreStats: ...
