"""Runs one request's step callback, away from the engine and from every other request."""

import asyncio
import inspect
import reprlib
import threading
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from queue import SimpleQueue

from skipstone.engine.events import Failure
from skipstone.types import StepContext, Steps


class StepCallbackRunner:
    """Calls come one at a time, on a thread that lasts as long as the request."""

    def __init__(
        self, steps: Steps, resume: Callable[[int, bytes], None], fail: Callable[[Failure], None]
    ) -> None:
        self._callback = steps.callback
        self._resume = resume
        self._fail = fail
        self._calls: SimpleQueue[StepContext | None] = SimpleQueue()
        # A coroutine belongs on its reader's loop, which is known only once somebody reads.
        self._loops: SimpleQueue[asyncio.AbstractEventLoop | None] = SimpleQueue()
        self._bound = self._closed = False
        self._running: Future[object] | None = None
        threading.Thread(target=self._main, name="skipstone-steps", daemon=True).start()

    def bind(self, loop: asyncio.AbstractEventLoop | None) -> None:
        if not self._bound:
            self._bound = True
            self._loops.put(loop)

    def call(self, context: StepContext) -> None:
        self._calls.put(context)

    def close(self) -> None:
        self._closed = True
        self._calls.put(None)
        self.bind(None)
        if running := self._running:
            running.cancel()

    def _main(self) -> None:
        while (context := self._calls.get()) is not None and not self._closed:
            try:
                answer: object = self._callback(context)
                if inspect.isawaitable(answer):
                    answer = self._await(answer)
                injected = _injected_bytes(answer)
            except BaseException as error:  # Whatever it was, the reader must not wait for ever.
                self._fail(Failure(f"The step callback failed: {error!r}", error))
                return
            self._resume(context.index, injected)

    def _await(self, answer: Awaitable[object]) -> object:
        async def wait() -> object:
            return await answer

        loop = self._loops.get()
        self._loops.put(loop)
        if self._closed:
            if inspect.iscoroutine(answer):
                answer.close()
            return None
        if loop is None:
            return asyncio.run(wait())
        self._running = asyncio.run_coroutine_threadsafe(wait(), loop)
        if self._closed:
            self._running.cancel()
        return self._running.result()


def _injected_bytes(answer: object) -> bytes:
    """What a callback returned, as bytes. guidance's callbacks return a mapping."""
    value = answer
    if isinstance(answer, Mapping) and answer.keys() <= {"injected_text", "injected_bytes"}:
        value = answer.get("injected_bytes") or answer.get("injected_text")
    if not isinstance(value, str | bytes | None):
        raise TypeError(
            f"it returned {reprlib.repr(answer)}, not text, bytes, None, or a mapping with "
            "`injected_text` or `injected_bytes`"
        )
    return value.encode() if isinstance(value, str) else value or b""
