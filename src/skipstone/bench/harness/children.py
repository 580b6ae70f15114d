"""Peers that are Python libraries. Each runs in a process of its own, asleep between its trials."""

import multiprocessing
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from multiprocessing.connection import Connection
from typing import Any

from skipstone.bench.harness.results import BenchError

_STOP_TIMEOUT_S = 5


def require_package(module: str, package: str) -> None:
    """Refuse a peer that cannot run, before any time is spent on the others."""
    if find_spec(module) is None:
        raise BenchError(f"A peer needs `pip install {package}`. Install it, or change --peers.")


@contextmanager
def run_child(
    label: str, make: Callable[..., Callable[..., Any]], *arguments: Any
) -> Iterator[Callable[..., Any]]:
    """Call `make(*arguments)` in a new process, and yield a function that calls the result."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_answer_calls, args=(theirs, make, arguments), daemon=True)
    process.start()
    theirs.close()

    def call(*arguments: Any) -> Any:
        try:
            ours.send(arguments)
            failure, result = ours.recv()
        except (EOFError, OSError):
            raise BenchError(f"{label} ended. Check that the machine has memory for it.") from None
        if failure:
            raise BenchError(f"{label} failed: {failure:.600}")
        return result

    try:
        yield call
    finally:
        ours.close()  # That ends a child that is idle, which can then release what it holds.
        process.join(_STOP_TIMEOUT_S)
        process.kill()
        process.join()


def _answer_calls(
    pipe: Connection, make: Callable[..., Callable[..., Any]], arguments: tuple[Any, ...]
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent reports Ctrl-C, and ends this.
    function = None
    reply: tuple[str | None, Any]  # The failure, or else the result.
    with suppress(EOFError, ConnectionError):  # The parent has gone.
        while True:
            call = pipe.recv()
            try:
                function = function or make(*arguments)
                reply = None, function(*call)
            except Exception as error:
                reply = f"{type(error).__name__}: {error}", None
            pipe.send(reply)
