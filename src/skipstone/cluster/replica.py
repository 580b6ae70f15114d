"""One engine, as a replica of a Ray Serve deployment."""

import asyncio
import os
from collections.abc import AsyncIterator
from dataclasses import dataclass
from uuid import uuid4

from skipstone.cluster.order import Order
from skipstone.cluster.recipe import Recipe
from skipstone.cluster.replay import Item
from skipstone.engine.events import EngineStats, Failure, ProbeRows
from skipstone.errors import EngineError, SkipstoneError

# Ray spends far more on a message than a socket does. So a stream's tokens wait to share one, for
# this long for each open stream. Its first and last never wait.
_WAIT_PER_STREAM_S = 0.03
_MAX_WAIT_S = 0.25


@dataclass(frozen=True)
class Report:
    replica: str
    threads: int
    stats: EngineStats


class Replica:
    def __init__(self, recipe: Recipe) -> None:
        self._model = recipe.load()
        self._id = uuid4().hex
        self._streams = 0

    async def check_health(self) -> None:
        """Ray Serve calls it, and replaces a replica that raises."""
        if not self._model.alive:
            raise EngineError("The replica's engine has died.")

    async def report(self) -> Report:
        return Report(self._id, self._model.info.threads, self._model.stats())

    async def generate(self, order: Order) -> AsyncIterator[list[Item]]:
        """The request's events, a few at a time. Cancelling the call cancels the request."""
        items: list[Item] = []
        news = asyncio.Event()
        running = asyncio.create_task(self._run(order, items, news))
        running.add_done_callback(lambda _: news.set())
        self._streams += 1
        try:
            while items or not running.done():
                if not items:
                    news.clear()
                    await news.wait()
                ready, items[:] = items.copy(), []
                yield ready
                wait_s = min(_MAX_WAIT_S, self._streams * _WAIT_PER_STREAM_S)
                await asyncio.wait([running], timeout=wait_s)
            running.result()
        finally:
            self._streams -= 1
            running.cancel()

    async def _run(self, order: Order, items: list[Item], news: asyncio.Event) -> None:
        probed: list[ProbeRows] = []
        try:
            request = order.request
            if request.params.constraint:
                request = await asyncio.to_thread(order.compiled, self._model)
            with self._model.submit(request, probed, checked=True) as stream:
                async for delta in stream:
                    while probed:
                        items.append(probed.pop(0))
                    items.append(delta)
                    news.set()
        except SkipstoneError as error:
            if not self._model.alive:
                # Until the next health check, it would look idle and fail all that it drew.
                os._exit(1)
            items.append(Failure(str(error)))
