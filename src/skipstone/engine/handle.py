"""How callers reach an engine. Only plain data crosses, so a process can stand in for a thread."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, Self, TypeAlias

from skipstone.backends.protocol import Floats
from skipstone.types import Delta, Request


@dataclass(frozen=True, slots=True)
class Failure:
    """The last event of a request that could not finish."""

    message: str

    @classmethod
    def of(cls, error: Exception) -> Self:
        return cls(f"The engine failed on this request ({error!r}). Other requests are unharmed.")


@dataclass(frozen=True, slots=True)
class ProbeRows:
    """One pass's answer to a `Probe`. A request's rows come in order, each of them once."""

    hidden: Mapping[int, Floats]  # By layer, [rows, hidden].
    logits: Floats | None  # [vocab_size], with the prompt's last rows only.


# A request's id and its news. Its last event is a `Failure`, or the delta that has `usage`.
Event: TypeAlias = tuple[str, Delta | ProbeRows | Failure]
# Given all of a step's events at once. It must neither block nor raise.
Listener: TypeAlias = Callable[[Sequence[Event]], None]


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineStats:
    """The engine between two steps."""

    running: int  # Sequences, so a request counts once for each choice that has started.
    waiting: int
    pages_used: int
    pages_cached: int
    pages_free: int
    page_size: int
    steps: int  # Since the start, as is the next.
    preemptions: int


class EngineHandle(Protocol):
    """An engine that reports to the `Listener` it was made with. Any thread may call it."""

    @property
    def alive(self) -> bool:
        """False once the engine has been closed or has died."""

    def submit(self, request: Request) -> None:
        """Queue a request that `check_request` returned. Raises EngineError unless alive."""

    def cancel(self, request_id: str) -> None:
        """End a request before the next step. An id that is not in flight is ignored."""

    def stats(self) -> EngineStats: ...

    def close(self) -> None:
        """Fail the requests in flight and release the back end."""
