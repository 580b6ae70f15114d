"""Lets the models of one process take turns on the cores.

Each model has a thread pool as wide as the machine. Two that ran at once would each wait, at every
barrier, for a thread that the other has pushed off its core.
"""

import threading
import time
from collections import deque

# A model keeps the cores this long before it gives way, so that two busy ones share them evenly
# even if one's passes are much shorter. A stream's reader does not notice a gap of this length.
SLICE_S = 0.02


class SharedCores:
    """The queue for the cores. Give the same one to each model."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.holder: Turn | None = None
        self.waiting: deque[Turn] = deque()


class Turn:
    """One thread's claim on the cores. Only that thread may call it.

    A pass cannot be interrupted. So once one has taken `patience_s`, the next model in the queue
    starts beside it: a very long text, or a model that hangs, slows the others but never stops
    them.
    """

    def __init__(self, cores: SharedCores, patience_s: float) -> None:
        self._cores = cores
        self._patience_s = patience_s
        self._slice_ends = self._patience_ends = 0.0

    @property
    def contended(self) -> bool:
        """Whether another model is waiting, so that the next pass should be short."""
        return bool(self._cores.waiting)

    def take(self) -> None:
        """Call this before each pass. It returns once this thread has the cores."""
        cores, now = self._cores, time.monotonic()
        self._patience_ends = now + self._patience_s
        if cores.holder is self and (now < self._slice_ends or not cores.waiting):
            return
        with cores.changed:
            cores.waiting.append(self)
            self.release()
            while (wait_s := self._wait_s()) != 0:
                cores.changed.wait(wait_s)
            now = time.monotonic()
            self._slice_ends, self._patience_ends = now + SLICE_S, now + self._patience_s
            cores.holder = cores.waiting.popleft()
            cores.changed.notify_all()

    def release(self) -> None:
        """Call this when there is no more work."""
        with self._cores.changed:
            if self._cores.holder is self:
                self._cores.holder = None
                self._cores.changed.notify_all()

    def _wait_s(self) -> float | None:
        """How long to wait before looking again. None is until the queue moves."""
        if self._cores.waiting[0] is not self:
            return None
        holder = self._cores.holder
        return 0 if holder is None else max(0, holder._patience_ends - time.monotonic())
