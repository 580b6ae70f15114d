"""What all the requests to one server share."""

import asyncio
import random
from concurrent.futures import ThreadPoolExecutor

from skipstone.machine import return_freed_memory
from skipstone.server.http.errors import ApiError
from skipstone.server.metrics import Metrics
from skipstone.server.pool.served import ServedModels
from skipstone.server.settings import Settings

_BODIES_HELD = 32  # Of the largest size.
_TIDY_S = 5.0


class Quota:
    """A bound on something that open requests hold. Only the event loop uses it."""

    def __init__(self, limit: int, unit: str) -> None:
        self._limit = limit
        self._unit = unit
        self._used = 0

    def take(self, amount: int) -> None:
        if self._used + amount > self._limit:
            raise ApiError(
                429,
                f"The server is full: it holds at most {self._limit:,} {self._unit} at once. "
                "Try again in a moment.",
                code="queue_full",
                headers={"Retry-After": "1"},
            )
        self._used += amount

    def give(self, amount: int) -> None:
        self._used -= amount


class State:
    def __init__(self, models: ServedModels, settings: Settings) -> None:
        self.models = models
        self.settings = settings
        self.metrics = Metrics()
        self.sequences = Quota(settings.max_queue, "sequences")
        self.body_bytes = Quota(_BODIES_HELD * settings.max_body_bytes, "bytes of requests")
        self.seeds = None if settings.seed is None else random.Random(settings.seed)
        # Tokenising takes over a hundred times a text's size. One thread for all large bodies
        # keeps that from adding up, and leaves the usual pool to everybody else.
        self.bulk_lane = ThreadPoolExecutor(1, "skipstone-bulk")
        self._tidying = False

    def tidy_soon(self) -> None:
        """The heap keeps what requests have freed, so the process would slowly grow."""

        def tidy() -> None:
            self._tidying = False
            self.bulk_lane.submit(return_freed_memory)

        if not self._tidying:
            self._tidying = True
            asyncio.get_running_loop().call_later(_TIDY_S, tidy)
