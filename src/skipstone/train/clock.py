"""A stopwatch that stands still while the process is suspended or the machine sleeps."""

import threading
import time
from typing import Self

_TICK_S = 0.25
_MAX_GAP_S = 2.0  # A longer gap between ticks means that the process was suspended.


class Stopwatch:
    """A context manager. It counts on from the `seconds` and `cpu_seconds` of earlier runs."""

    def __init__(self, seconds: float = 0.0, cpu_seconds: float = 0.0) -> None:
        self._seconds, self._cpu_origin = seconds, time.process_time() - cpu_seconds
        self._last = time.monotonic()
        self._lock, self._stopped = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._tick, name="stopwatch", daemon=True)

    def seconds(self) -> float:
        with self._lock:
            now = time.monotonic()
            self._seconds += min(now - self._last, _MAX_GAP_S)
            self._last = now
            return self._seconds

    def cpu_seconds(self) -> float:
        return time.process_time() - self._cpu_origin

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        self._thread.join()

    def _tick(self) -> None:
        while not self._stopped.wait(_TICK_S):
            self.seconds()
