"""The progress of long stages, on stderr: as bars on a terminal, as a few lines in a log."""

import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

from skipstone.types import Progress

DOWNLOADING = "Downloading"  # The one stage that counts bytes.


def size_text(nbytes: int) -> str:
    if nbytes >= 999.5e6:
        return f"{nbytes / 1e9:,.1f} GB"
    if nbytes >= 999.5e3:
        return f"{nbytes / 1e6:.0f} MB"
    return f"{nbytes / 1e3:.0f} kB" if nbytes >= 1000 else f"{nbytes} B"


def _amount(stage: str, done: int, total: int) -> str:
    return f" ({size_text(done)} of {size_text(total)})" if stage == DOWNLOADING else ""


def _log_lines() -> Progress:
    """A line when a stage starts, and one for each further tenth."""
    tenths: dict[str, int] = {}

    def show(stage: str, done: int, total: int) -> None:
        percent = min(100, 100 * done // total) if total > 0 else 0
        if percent // 10 > tenths.get(stage, -1):
            tenths[stage] = percent // 10
            line = f"{stage}: {percent}%{_amount(stage, done, total)}" if total > 0 else stage
            print(line, file=sys.stderr, flush=True)

    return show


def _progress_bars(stack: ExitStack) -> Progress:
    """One bar for each stage, until `stack` closes."""
    from rich import progress
    from rich.console import Console

    bars = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        progress.TextColumn("{task.fields[amount]}", markup=False),
        console=Console(stderr=True),
        redirect_stdout=False,
        refresh_per_second=4,
    )
    stack.enter_context(bars)
    task = cache(lambda stage: bars.add_task(stage, total=None, amount=""))

    def show(stage: str, done: int, total: int) -> None:
        amount = _amount(stage, done, total).strip()
        bars.update(task(stage), completed=done, total=total or None, amount=amount)

    return show


@contextmanager
def terminal_progress() -> Iterator[Progress]:
    """A `Progress` that shows nothing, and does not import rich, until it is told of work."""
    stack, on_terminal = ExitStack(), sys.stderr.isatty()
    display = cache(lambda: _progress_bars(stack) if on_terminal else _log_lines())
    lock = threading.Lock()  # Downloads report from several threads.

    def progress(stage: str, done: int, total: int) -> None:
        # A stage may quote a file name from the Hub, which must not steer the terminal.
        label = "".join(char if char.isprintable() else "?" for char in stage)
        with lock:
            display()(label, done, total)

    with stack:
        yield progress
