"""The deltas of several core requests, as the one stream that a reply renders."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from skipstone.engine.events import ProbeRows
from skipstone.engine.host.stream import Stream, has_news
from skipstone.loaded import LoadedModel
from skipstone.types import Delta, Request

Event: TypeAlias = tuple[int, Delta]  # With the position of its request among the reply's.

_BACKLOG = 256  # Unread deltas of each choice, beyond those that the socket has taken.


@dataclass(frozen=True)
class Events:
    _source: AsyncIterator[Event]
    ready: Callable[[], bool]  # True only if the next one can be had without waiting.

    def __aiter__(self) -> AsyncIterator[Event]:
        return self._source


@asynccontextmanager
async def submitted(
    model: LoadedModel,
    requests: Sequence[Request],
    watch: Callable[[int, Delta], None],
    *,
    throttled: bool,
    probed: list[ProbeRows] | None = None,
) -> AsyncIterator[Events]:
    """Run checked requests. However the block ends, whatever is unfinished is cancelled.

    `watch` sees each event just before the reader does. If `throttled`, a request whose reader lags
    gives up its place in the engine until the reader catches up.
    """

    def submit(request: Request) -> Stream:
        backlog = _BACKLOG * request.params.n if throttled else None
        return model.submit(request, probed, backlog=backlog, checked=True)

    with ExitStack() as stack:
        if len(requests) == 1:  # The usual case needs no task and no queue.
            stream = stack.enter_context(submit(requests[0]))
            yield Events(_single(stream, watch), partial(has_news, stream))
            return
        queue: asyncio.Queue[Event | Exception | None] = asyncio.Queue(len(requests))
        for position, request in enumerate(requests):
            stream = stack.enter_context(submit(request))
            stack.callback(asyncio.create_task(_pump(position, stream, queue)).cancel)
            await asyncio.sleep(0)  # A batch may be large.
        yield Events(_drain(queue, len(requests), watch), lambda: False)


async def _single(
    stream: AsyncIterable[Delta], watch: Callable[[int, Delta], None]
) -> AsyncIterator[Event]:
    async for delta in stream:
        watch(0, delta)
        yield 0, delta


async def _pump(
    position: int, stream: AsyncIterable[Delta], queue: asyncio.Queue[Event | Exception | None]
) -> None:
    try:
        async for delta in stream:
            await queue.put((position, delta))
    except Exception as error:
        await queue.put(error)
    else:
        await queue.put(None)


async def _drain(
    queue: asyncio.Queue[Event | Exception | None],
    running: int,
    watch: Callable[[int, Delta], None],
) -> AsyncIterator[Event]:
    while running:
        item = await queue.get()
        if item is None:
            running -= 1
        elif isinstance(item, Exception):
            raise item
        else:
            watch(*item)
            yield item
