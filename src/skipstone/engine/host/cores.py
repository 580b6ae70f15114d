"""Lets the models of one process take turns on the cores.

Each model has a thread pool as wide as the machine. Two that ran at once would each wait, at every
barrier, for a thread that the other has pushed off its core.
"""

import threading
import time
from collections import deque

# A model keeps the cores this long before it gives way. A stream's reader does not notice the gap.
SLICE_S = 0.02
# After another's longer pass it keeps them as long as that took, up to this, so that two busy
# models share them about evenly.
_MAX_SLICE_S = 0.1


class SharedCores:
    """The queue for the cores. Give the same one to each model."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.holder: Turn | None = None
        self.waiting: deque[Turn] = deque()
        self.last_pass_s = 0.0  # Of the model that has just given way.


class Turn:
    """One thread's claim on the cores. Only that thread may call it.

    A pass cannot be interrupted. So once one has taken `patience_s`, the next model in the queue
    starts beside it: a very slow pass, or a model that hangs, slows the others but never stops
    them.
    """

    def __init__(self, cores: SharedCores, patience_s: float) -> None:
        self._cores = cores
        self._patience_s = patience_s
        self._slice_ends = self._pass_started = 0.0

    @property
    def contended(self) -> bool:
        """Whether another model is waiting, so that the next pass should be short."""
        return bool(self._cores.waiting)

    def take(self) -> None:
        """Call this before each pass. It returns once this thread has the cores."""
        cores, now = self._cores, time.monotonic()
        pass_s, self._pass_started = now - self._pass_started, now
        if cores.holder is self and (now < self._slice_ends or not cores.waiting):
            return
        with cores.changed:
            cores.waiting.append(self)
            if cores.holder is self:
                cores.last_pass_s = pass_s
                self.release()
            while (wait_s := self._wait_s()) != 0:
                cores.changed.wait(wait_s)
            self._pass_started = now = time.monotonic()
            self._slice_ends = now + min(max(SLICE_S, cores.last_pass_s), _MAX_SLICE_S)
            cores.holder, cores.last_pass_s = cores.waiting.popleft(), 0.0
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
        if (holder := self._cores.holder) is None:
            return 0
        return max(0, holder._pass_started + holder._patience_s - time.monotonic())
