"""Tells a step that hangs from one that is only long."""

import sys
import threading
import traceback
from collections.abc import Callable, Hashable

TICK_S = 5.0
# The timeout for one op of the native core. None takes minutes, even with weights on a slow disk.
OP_TICKS = 24
# The timeout for a whole pass, on back ends that count no ops. Their first may compile kernels.
PASS_TICKS = 360


def stalls(thread: threading.Thread, progress: Callable[[], Hashable], patience_ticks: int) -> bool:
    """Wait until `thread` ends (False), or `progress` is unchanged for that many ticks (True).

    `progress` gives None while the thread has no work. Ticks are counted, and no clock is read, so
    however long the process is suspended, that is one tick.
    """
    last: Hashable = None
    stalled_ticks = 0
    while stalled_ticks < patience_ticks:
        thread.join(TICK_S)
        if not thread.is_alive():
            return False
        now = progress()
        last, stalled_ticks = now, stalled_ticks + 1 if now is not None and now == last else 0
    return True


def stack_of(thread: threading.Thread) -> str:
    return "".join(traceback.format_stack(sys._current_frames().get(thread.ident or 0)))
