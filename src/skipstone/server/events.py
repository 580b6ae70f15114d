"""The deltas of several core requests, as the one stream that a reply renders."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TypeAlias

from skipstone.loaded import LoadedModel
from skipstone.types import Delta, Request

Event: TypeAlias = tuple[int, Delta]  # With the position of its request among the reply's.


@contextmanager
def submitted(model: LoadedModel, requests: Sequence[Request]) -> Iterator[AsyncIterator[Event]]:
    """Run the requests. However the block ends, whatever is unfinished is cancelled."""
    with ExitStack() as stack:
        streams = [stack.enter_context(model.submit(request)) for request in requests]
        if len(streams) == 1:  # The usual case needs no task and no queue.
            yield ((0, delta) async for delta in streams[0])
            return
        queue: asyncio.Queue[Event | Exception | None] = asyncio.Queue(len(streams))
        for position, stream in enumerate(streams):
            stack.callback(asyncio.create_task(_pump(position, stream, queue)).cancel)
        yield _drain(queue, len(streams))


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
    queue: asyncio.Queue[Event | Exception | None], running: int
) -> AsyncIterator[Event]:
    while running:
        item = await queue.get()
        if item is None:
            running -= 1
        elif isinstance(item, Exception):
            raise item
        else:
            yield item
