"""The report that every benchmark returns, and the files that results are saved in."""

import os
import platform
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeAlias

import psutil

from skipstone import __version__, machine
from skipstone.errors import SkipstoneError
from skipstone.storage.atomic import PARTIAL, atomic_path

# Raise it when a key is removed or changes its meaning.
FORMAT_VERSION = 1
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")

Report: TypeAlias = dict[str, Any]


class BenchError(SkipstoneError):
    """A measurement could not be made, or could not be trusted."""


def new_report(benchmark: str, method: Sequence[str], **results: Any) -> Report:
    """`results` with their hardware and method, so that they can be read without the command."""
    return {
        "format_version": FORMAT_VERSION,
        "benchmark": benchmark,
        "skipstone_version": __version__,
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "hardware": {
            "cpu": machine.cpu_name(),
            "logical_cpus": os.cpu_count(),
            "memory_bytes": psutil.virtual_memory().total,
            "system": f"{platform.system()} {platform.machine()}",
        },
        "method": list(method),
        **results,
    }


@contextmanager
def replace_file(file: Path, advice: str) -> Iterator[Path]:
    """Yield a path to write, which replaces `file`. `advice` ends the error if that fails."""
    # Named for this process, since runs that share a --reference-dir may write one file at once.
    partial = file.parent / f"{file.name}.{os.getpid()}{PARTIAL}"
    try:
        with atomic_path(file, partial):
            yield partial
    except OSError as error:
        raise BenchError(f"Cannot write {file}: {error.strerror or error}. {advice}") from error


def check_plot(file: Path) -> None:
    """Refuse a plot that cannot be drawn, before a run is spent on it."""
    if file.suffix.lower() not in _PLOT_SUFFIXES:
        raise BenchError(f"Cannot plot to {file}. End its name with {', '.join(_PLOT_SUFFIXES)}.")
    if find_spec("matplotlib") is None:
        raise BenchError("A plot needs matplotlib. In Skipstone's folder: pip install '.[plot]'")


def safe_label(text: str) -> str:
    """Text from a user or a server, with its control characters replaced."""
    return "".join(char if char.isprintable() else "?" for char in text)
