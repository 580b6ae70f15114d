"""The deltas of several core requests, as the one stream that a reply renders."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager
from typing import TypeAlias

from skipstone.engine.handle import ProbeRows
from skipstone.engine.stream import Stream
from skipstone.loaded import LoadedModel
from skipstone.types import Delta, Request

Event: TypeAlias = tuple[int, Delta]  # With the position of its request among the reply's.

_BACKLOG = 256  # Unread deltas of each choice, beyond those that the socket has taken.


@asynccontextmanager
async def submitted(
    model: LoadedModel,
    requests: Sequence[Request],
    watch: Callable[[int, Delta], None],
    *,
    throttled: bool,
    probed: list[ProbeRows] | None = None,
) -> AsyncIterator[AsyncIterator[Event]]:
    """Run the requests. However the block ends, whatever is unfinished is cancelled.

    `watch` sees each event just before the reader does. If `throttled`, a request whose reader lags
    gives up its place in the engine until the reader catches up.
    """

    def submit(request: Request) -> Stream:
        backlog = _BACKLOG * request.params.n if throttled else None
        return model.submit(request, probed, backlog=backlog)

    with ExitStack() as stack:
        if len(requests) == 1:  # The usual case needs no task and no queue.
            yield _single(stack.enter_context(submit(requests[0])), watch)
            return
        queue: asyncio.Queue[Event | Exception | None] = asyncio.Queue(len(requests))
        for position, request in enumerate(requests):
            stream = stack.enter_context(submit(request))
            stack.callback(asyncio.create_task(_pump(position, stream, queue)).cancel)
            await asyncio.sleep(0)  # Submitting checks every token, and a batch may be large.
        yield _drain(queue, len(requests), watch)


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
