"""How callers reach an engine. Only plain data crosses, so a process can stand in for a thread."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

from skipstone.engine.events import EngineStats, Event
from skipstone.types import Request

# Given all of a step's events at once. It must neither block nor raise.
Listener: TypeAlias = Callable[[Sequence[Event]], None]


class EngineHandle(Protocol):
    """An engine that reports to the `Listener` it was made with. Any thread may call it."""

    @property
    def alive(self) -> bool:
        """False once the engine has been closed or has died."""

    def submit(self, request: Request) -> None:
        """Queue a request that `check_request` returned. Raises EngineError unless alive."""

    def cancel(self, request_id: str) -> None:
        """End a request before the next step. An id that is not in flight is ignored."""

    def pause(self, request_id: str, paused: bool) -> None:
        """Pause a request that is decoding, which frees its slots and pages; or unpause it."""

    def resume(self, request_id: str, index: int, injected: bytes) -> None:
        """Answer a choice's `StepContext`, with the text to inject, if any."""

    def stats(self) -> EngineStats: ...

    def close(self) -> None:
        """Fail the requests in flight and release the back end."""
