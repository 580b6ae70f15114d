"""What every benchmark's result carries, so that a figure can be read without its command."""

import os
import platform
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any, TypeAlias

import psutil

from skipstone import machine
from skipstone.errors import SkipstoneError
from skipstone.types import KVCacheDtype, Quantization

# Raise it when a key is removed or changes its meaning.
FORMAT_VERSION = 1

Report: TypeAlias = dict[str, Any]


class BenchError(SkipstoneError):
    """A measurement could not be made, or could not be trusted."""


@dataclass(frozen=True)
class Subject:
    """The model to measure, and how Skipstone runs it."""

    model: str
    quantization: Quantization = "q8"
    threads: int | None = None
    kv_cache_dtype: KVCacheDtype = "auto"


def new_report(benchmark: str, method: Sequence[str], **results: Any) -> Report:
    return {
        "format_version": FORMAT_VERSION,
        "benchmark": benchmark,
        "skipstone_version": _version(),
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


def settle() -> None:
    """Wait between two turns, until the workers of the side that ran last have stopped spinning."""
    time.sleep(0.1)


def spread(values: Sequence[float]) -> dict[str, Any]:
    """A few rounds cannot support a confidence interval, so give their range and all of them."""
    return {
        "median": statistics.median(values),
        "min": min(values),
        "max": max(values),
        "rounds": list(values),
    }


@contextmanager
def replacing(file: Path) -> Iterator[Path]:
    """A file to write, which gets the name of `file` only once it is whole."""
    partial = file.with_name(f"{file.name}.{os.getpid()}.partial")
    try:
        yield partial
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)


def _version() -> str | None:
    try:
        return metadata.version("skipstone")
    except metadata.PackageNotFoundError:  # Run from a source tree.
        return None
