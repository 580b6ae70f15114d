"""Computes masks on a second thread while the pass runs."""

import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from skipstone.engine.guided import Slot


class Masker:
    """Its thread starts with the first mask."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(1, thread_name_prefix="skipstone-masks")
        self._slots: Sequence[Slot] = ()
        self._work: Future[None] | None = None
        self._spent_s = 0.0

    def start(self, slots: Sequence[Slot]) -> None:
        started = time.perf_counter()
        self._slots, self._work = slots, self._pool.submit(_compute, slots)
        self._spent_s = time.perf_counter() - started

    def finish(self) -> float:
        """Wait for the masks. Gives the seconds that they have cost the calling thread."""
        started = time.perf_counter()
        work, slots, self._work, self._slots = self._work, self._slots, None, ()
        assert work is not None
        if work.cancel():  # The pass left the thread no core.
            _compute(slots)
        else:
            work.result()
        return self._spent_s + time.perf_counter() - started

    def close(self) -> None:
        self._pool.shutdown()


def _compute(slots: Sequence[Slot]) -> None:
    for slot in slots:
        slot.compute_mask()
