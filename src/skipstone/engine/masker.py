"""Computes masks on a second thread while the pass runs."""

import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from skipstone.backends.protocol import TokenMask
from skipstone.engine.decoding.constraint import ConstraintState
from skipstone.errors import RequestError


@dataclass(slots=True)
class NextToken:
    """The token that follows one row of the next pass: it is forced, or drawn under a course."""

    forced: int | None = None
    course: ConstraintState | None = None
    sampled: bool = True  # False where nobody needs the row's logits.
    mask: TokenMask | None = None
    mask_s: float | None = None  # None until the mask is computed.
    fault: RequestError | None = None  # Why it has no mask. That matters only if it is reached.

    def compute_mask(self) -> None:
        if self.course and self.mask_s is None:
            started = time.perf_counter()
            try:
                self.mask = self.course.mask()
            except RequestError as error:
                self.fault = error
            self.mask_s = time.perf_counter() - started


class MaskWorker:
    """Its thread starts with the first mask."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(1, thread_name_prefix="skipstone-masks")
        self._slots: Sequence[NextToken] = ()
        self._work: Future[None] | None = None
        self._spent_s = 0.0

    def start(self, slots: Sequence[NextToken]) -> None:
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


def _compute(slots: Sequence[NextToken]) -> None:
    for slot in slots:
        slot.compute_mask()
