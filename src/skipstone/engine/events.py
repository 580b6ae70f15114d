"""What an engine reports: each request's events, and its own statistics."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import zip_longest
from typing import Self, TypeAlias

from skipstone.backends.protocol import Floats
from skipstone.cache.store import StoreStats
from skipstone.errors import RequestError
from skipstone.types import Delta, StepContext


@dataclass(frozen=True, slots=True)
class Failure:
    """The last event of a request that could not finish."""

    message: str
    cause: BaseException | None = None  # The step callback's exception, if that was it.

    @classmethod
    def of(cls, error: Exception) -> Self:
        if isinstance(error, RequestError):
            return cls(str(error))
        return cls(f"The engine failed on this request ({error!r}). Other requests are unharmed.")


@dataclass(frozen=True, slots=True)
class ProbeRows:
    """One pass's answer to a `Probe`. A request's rows come in order, each of them once."""

    hidden: Mapping[int, Floats]  # By layer, [rows, hidden].


# A request's id and what happened. Its last event is a `Failure`, or the delta that has `usage`.
# After a `StepContext`, that choice is suspended until `resume`.
Event: TypeAlias = tuple[str, Delta | ProbeRows | StepContext | Failure]


@dataclass(kw_only=True)
class EngineCounters:
    """Counts since the engine started."""

    steps: int = 0
    preemptions: int = 0
    prompt_tokens: int = 0  # Of completed prefills, cached tokens included.
    generation_tokens: int = 0
    prefix_cache_queries: int = 0  # In tokens, as is the next. A request counts once.
    prefix_cache_hits: int = 0
    image_tiles_encoded: int = 0
    # Of completed prefills: those that the prefix cache or an earlier encoding supplied.
    image_tiles_reused: int = 0
    drafts: int = 0
    draft_tokens: int = 0
    accepted_by_position: tuple[int, ...] = ()  # How many drafts had their nth token accepted.

    @property
    def accepted_tokens(self) -> int:
        return sum(self.accepted_by_position)

    def count_draft(self, tokens: int, accepted: int) -> None:
        self.drafts += 1
        self.draft_tokens += tokens
        both = zip_longest(self.accepted_by_position, [1] * accepted, fillvalue=0)
        self.accepted_by_position = tuple(map(sum, both))


@dataclass(kw_only=True)
class EngineStats(StoreStats, EngineCounters):
    """The engine between two steps."""

    running: int  # Sequences, so a request counts once for each choice that has started.
    waiting: int
    image_bytes_cached: int = 0  # Encoded tiles' rows. `LoadedModel` adds decoded tiles' pixels.

    @property
    def kv_cache_usage(self) -> float:
        """The share of the pages that requests hold, or of the window pages if that is more."""
        return max(self.pages_used / max(1, self.pages_total), self.windows.usage)
