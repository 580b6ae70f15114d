"""All the replicas of a deployment, as the one engine that the server talks to."""

import asyncio
import logging
import threading
import time
from collections.abc import Iterable
from dataclasses import fields, replace
from itertools import zip_longest
from typing import Any

from ray.exceptions import RayActorError
from ray.serve.handle import DeploymentHandle

from skipstone.cluster.order import Order
from skipstone.cluster.replay import Item, Replay
from skipstone.cluster.replica import Report
from skipstone.engine.events import EngineStats, Failure, Totals
from skipstone.engine.host.handle import Listener
from skipstone.errors import EngineError
from skipstone.types import Delta, Request

logger = logging.getLogger(__name__)

_RUNS = 4  # A request that kills its replica must not go round for ever.
_POLL_S = 1.0
_POLL_TIMEOUT_S = 5.0
# For this long without any replica, requests wait for Ray to start one.
_PATIENCE_S = 120.0
_LOST = "No replica answers. Look at the Ray cluster, and at the server's log."
_CLOSED = "The server is stopping."


class ClusterHandle:
    """An `EngineHandle`. Its work is on an event loop of its own, which any thread may wake."""

    def __init__(
        self, deployment: DeploymentHandle[Any], first: Report, listener: Listener
    ) -> None:
        self._deployment = deployment
        self._generate = deployment.options(method_name="generate", stream=True)
        self._listener = listener
        self._tasks: dict[str, asyncio.Task[None]] = {}
        # Each replica's last, kept after it dies so that no counter falls.
        self._reports = {first.replica: first.stats}
        self._stats = first.stats
        self._heard_at = time.monotonic()
        self._closed = False
        self._loop = asyncio.new_event_loop()
        self._watching = self._loop.create_task(self._watch())
        self._thread = threading.Thread(target=self._main, name="skipstone-cluster", daemon=True)
        self._thread.start()

    @property
    def alive(self) -> bool:
        """It is true again once a replica is back."""
        return not self._closed and time.monotonic() - self._heard_at < _PATIENCE_S

    def submit(self, request: Request) -> None:
        if request.params.steps:
            raise EngineError("A step callback cannot run on replicas. Use an engine in process.")
        if not self.alive:
            raise EngineError(_CLOSED if self._closed else _LOST)
        self._loop.call_soon_threadsafe(self._start, request)

    def cancel(self, request_id: str) -> None:
        if not self._closed:
            self._loop.call_soon_threadsafe(self._cancel, request_id)

    def pause(self, request_id: str, paused: bool) -> None:
        """A replica runs on for a slow reader, which frees its seat as surely."""

    def resume(self, request_id: str, index: int, injected: bytes) -> None:
        """No request has a step callback."""

    def stats(self) -> EngineStats:
        """Summed over the replicas, and up to a second old."""
        return self._stats

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._loop.call_soon_threadsafe(self._watching.cancel)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _main(self) -> None:
        self._loop.run_until_complete(asyncio.wait([self._watching]))
        self._closed = True
        if tasks := self._fail_all(_CLOSED):
            self._loop.run_until_complete(asyncio.wait(tasks))

    def _start(self, request: Request) -> None:
        task = self._tasks[request.id] = self._loop.create_task(self._follow(request))
        task.add_done_callback(lambda _: self._tasks.pop(request.id))

    def _cancel(self, request_id: str) -> None:
        if task := self._tasks.get(request_id):
            task.cancel()

    def _fail_all(self, message: str) -> list[asyncio.Task[None]]:
        self._listener([(request_id, Failure(message)) for request_id in self._tasks])
        return [task for task in self._tasks.values() if task.cancel()]

    async def _follow(self, request: Request) -> None:
        order, replay = Order.of(request), Replay(request.params.n)
        submitted_at = time.perf_counter()
        failure = Failure(f"{_RUNS} replicas died in turn while they ran this request.")
        try:
            for _ in range(_RUNS):
                try:
                    await self._run(order, replay, submitted_at)
                    return
                except RayActorError:
                    logger.warning("A replica was lost. Its request goes on with another.")
                    replay.restart()
        except Exception as error:
            logger.exception("A request failed.")
            failure = Failure.of(error)
        finally:
            order.ended = True
        self._listener([(request.id, failure)])

    async def _run(self, order: Order, replay: Replay, submitted_at: float) -> None:
        """Run the request from its start, on the replica that the router chooses."""
        lost_s = time.perf_counter() - submitted_at
        response: Any = self._generate.remote(order)
        try:
            async for items in response:
                self._heard_at = time.monotonic()
                fresh = [_delayed(item, lost_s) for item in replay.new(items)]
                # Before its client can hear of the end and send its next turn.
                order.ended |= any(map(_is_last, fresh))
                self._listener([(order.request.id, item) for item in fresh])
                if order.ended and isinstance(fresh[-1], Failure):
                    response.cancel()
                    return
        except asyncio.CancelledError:
            response.cancel()
            raise
        except RayActorError:
            if not order.ended:
                response.cancel()  # The replica may be only out of reach.
                raise

    async def _watch(self) -> None:
        while True:
            try:
                asked = self._deployment.broadcast("report")
                answers = await asked.results_async(
                    timeout_s=_POLL_TIMEOUT_S, return_exceptions=True
                )
            except Exception as error:  # There is no replica just now, or one that hangs.
                logger.debug("The replicas did not report: %r", error)
                answers = []
            if live := {each.replica: each.stats for each in answers if isinstance(each, Report)}:
                self._reports |= live
                self._stats = _summed(self._reports.values(), list(live.values()))
                self._heard_at = time.monotonic()
            elif not self.alive:
                self._fail_all(_LOST)
            await asyncio.sleep(_POLL_S)


def _is_last(item: Item) -> bool:
    return isinstance(item, Failure) or (isinstance(item, Delta) and item.usage is not None)


def _delayed(item: Item, lost_s: float) -> Item:
    """The time spent on replicas that died counts as time in the queue."""
    if not isinstance(item, Delta) or (usage := item.usage) is None:
        return item
    usage = replace(
        usage,
        queue_s=usage.queue_s + lost_s,
        total_latency_ms=usage.total_latency_ms + 1000 * lost_s,
    )
    return replace(item, usage=usage)


def _summed(ever: Iterable[EngineStats], live: list[EngineStats]) -> EngineStats:
    """Counters are of all the replicas that there have been, and gauges of those that are left."""
    counters, ever = {each.name for each in fields(Totals)}, list(ever)
    total: dict[str, Any] = {"page_size": live[0].page_size}
    for name in {each.name for each in fields(EngineStats)} - total.keys():
        values = [getattr(stats, name) for stats in (ever if name in counters else live)]
        is_series = isinstance(values[0], tuple)
        total[name] = (
            tuple(map(sum, zip_longest(*values, fillvalue=0))) if is_series else sum(values)
        )
    return EngineStats(**total)
