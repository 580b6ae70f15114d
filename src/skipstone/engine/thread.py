"""An engine on a thread of its own."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from queue import SimpleQueue

from skipstone.engine.core import Engine
from skipstone.engine.handle import EngineStats, Event, Failure, Listener
from skipstone.errors import EngineError
from skipstone.types import Delta, Request

logger = logging.getLogger(__name__)

# Writing to a socket, and the reader that it wakes, take a core from the pass. So in a batch this
# large, quick steps share one delivery.
_CROWD = 8
_DELIVERY_S = 0.04


class EngineThread:
    """An `EngineHandle`. It takes no lock, since the garbage collector may call it anywhere."""

    def __init__(self, engine: Engine, listener: Listener) -> None:
        self._engine = engine
        self._listener = listener
        # A request and its time, a call to make between steps, or None to wake the thread.
        self._inbox: SimpleQueue[tuple[Request, float] | Callable[[], None] | None] = SimpleQueue()
        self._in_inbox: set[str] = set()
        self._stats = engine.stats()
        self._held: list[Event] = []
        self._delivered_at = 0.0
        self._ended: str | None = None  # Why no more requests are taken.
        # A daemon, or the interpreter would wait for it before running the hook that closes it.
        self._thread = threading.Thread(target=self._main, name="skipstone-engine", daemon=True)
        self._thread.start()

    @property
    def alive(self) -> bool:
        return self._ended is None and self._thread.is_alive()

    def submit(self, request: Request) -> None:
        # The thread sets `_ended` and then reads this set; we do the reverse, so one of the two
        # always notices the other and no request is left waiting.
        self._in_inbox.add(request.id)
        if not self.alive:
            self._in_inbox.discard(request.id)
            raise EngineError(
                self._ended or "The engine did not survive a fork. Load the model in this process."
            )
        self._inbox.put((request, time.perf_counter()))

    def cancel(self, request_id: str) -> None:
        if self._ended is None:
            self._inbox.put(partial(self._engine.cancel, request_id))

    def pause(self, request_id: str, paused: bool) -> None:
        if self._ended is None:
            self._inbox.put(partial(self._engine.pause, request_id, paused))

    def resume(self, request_id: str, index: int, injected: bytes) -> None:
        if self._ended is None:
            self._inbox.put(partial(self._resume, request_id, index, injected))

    def stats(self) -> EngineStats:
        stats = self._stats
        return replace(stats, waiting=stats.waiting + len(self._in_inbox))

    def close(self) -> None:
        self._ended = self._ended or "The engine has been closed. Load the model again to use it."
        self._inbox.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _resume(self, request_id: str, index: int, injected: bytes) -> None:
        self._held += self._engine.resume(request_id, index, injected)
        self._deliver()

    def _deliver(self) -> None:
        if self._held:
            events, self._held, self._delivered_at = self._held, [], time.perf_counter()
            self._listener(events)

    def _can_wait(self, events: list[Event], before: EngineStats) -> bool:
        """Only tokens from the middle of replies do."""
        return (
            before.running >= _CROWD
            and time.perf_counter() - self._delivered_at < _DELIVERY_S
            and self._stats.prompt_tokens == before.prompt_tokens
            and all(isinstance(item, Delta) and not item.finish_reason for _, item in events)
        )

    def _main(self) -> None:
        engine = self._engine
        try:
            while self._read_inbox():
                plan = engine.plan()
                # A pass may be long, and people watch meanwhile.
                before = self._stats = engine.stats()
                events = engine.run(plan)
                self._stats = engine.stats()
                self._held += events
                if not self._can_wait(events, before):
                    self._deliver()
        except BaseException as error:
            self._ended = f"The engine has died ({error!r}). Restart it."
            logger.exception("The engine has died.")
        finally:
            failure = Failure(self._ended or "")
            stranded = {*engine.request_ids, *self._in_inbox.copy()}
            self._in_inbox.clear()
            self._stats = replace(self._stats, running=0, waiting=0)
            self._listener([*self._held, *((request_id, failure) for request_id in stranded)])
            engine.close()

    def _read_inbox(self) -> bool:
        """Apply what has arrived, sleeping while there is no work. False once closed."""
        engine = self._engine
        while self._ended is None and (engine.idle or not self._inbox.empty()):
            self._deliver()
            match self._inbox.get():
                case (request, submitted_at):
                    try:
                        engine.add(request, submitted_at)
                    except Exception as error:
                        logger.exception("A request could not start.")
                        self._listener([(request.id, Failure.of(error))])
                    self._stats = engine.stats()
                    self._in_inbox.discard(request.id)
                case call if callable(call):
                    call()
                    self._stats = engine.stats()
        return self._ended is None
