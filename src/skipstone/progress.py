"""The progress of long stages, on stderr: as bars on a terminal, as a few lines in a log."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from skipstone.types import Progress

if TYPE_CHECKING:
    import rich.progress


class _LogLines:
    """A line when a stage starts, and one for each further tenth."""

    def __init__(self) -> None:
        self._tenths: dict[str, int] = {}

    def show(self, stage: str, done: int, total: int) -> None:
        percent = min(100, 100 * done // total) if total > 0 else 0
        if percent // 10 > self._tenths.get(stage, -1):
            self._tenths[stage] = percent // 10
            print(f"{stage}: {percent}%" if total > 0 else stage, file=sys.stderr, flush=True)

    def close(self) -> None:
        pass


class _ProgressBars:
    """One bar for each stage. rich is slow to import, so that waits for the first report."""

    def __init__(self) -> None:
        self._bars: rich.progress.Progress | None = None
        self._tasks: dict[str, rich.progress.TaskID] = {}

    def show(self, stage: str, done: int, total: int) -> None:
        if self._bars is None:
            self._bars = _start_bars()
        if stage not in self._tasks:
            self._tasks[stage] = self._bars.add_task(stage, total=None)
        self._bars.update(self._tasks[stage], completed=done, total=total or None)

    def close(self) -> None:
        if self._bars is not None:
            self._bars.stop()


def _start_bars() -> "rich.progress.Progress":
    from rich import progress
    from rich.console import Console

    bars = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=Console(stderr=True),
        redirect_stdout=False,
        refresh_per_second=4,
    )
    bars.start()
    return bars


@contextmanager
def terminal_progress() -> Iterator[Progress]:
    """A `Progress` that shows nothing until it is told of work."""
    display = _ProgressBars() if sys.stderr.isatty() else _LogLines()
    lock = threading.Lock()  # Downloads report from several threads.

    def progress(stage: str, done: int, total: int) -> None:
        # A stage may quote a file name from the Hub, which must not steer the terminal.
        label = "".join(char if char.isprintable() else "?" for char in stage)
        with lock:
            display.show(label, done, total)

    try:
        yield progress
    finally:
        display.close()
