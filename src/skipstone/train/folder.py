"""A run's folder: the drafter at the top, and under `training/` all that resuming needs."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
from filelock import FileLock, Timeout

from skipstone.errors import ConfigError
from skipstone.storage.atomic import PARTIAL
from skipstone.train.examples import ExampleStore
from skipstone.train.files import write_atomic
from skipstone.train.target import TargetModel

# Covers run.json, the examples and the trainer's checkpoint.
FORMAT_VERSION = 1
_REMEDY = "Choose another --out."


@dataclass(kw_only=True)
class RunInfo:
    """The contents of run.json."""

    version: int = FORMAT_VERSION
    model: str
    fingerprint: str
    layers: list[int] = field(default_factory=list)  # The target's layers that are collected.
    data_s: float = 0.0
    data_cpu_s: float = 0.0


class RunFolder:
    def __init__(self, path: Path, target: TargetModel) -> None:
        self.path, self._work = path, path / "training"
        self.checkpoint = self._work / "checkpoint.safetensors"
        self.info = RunInfo(model=target.name, fingerprint=target.checkpoint.content_fingerprint)
        if (file := self._work / "run.json").exists():
            self.info = _read_info(file, self.info)
        self.save_info()
        for leftover in self._work.rglob(f"*{PARTIAL}"):
            leftover.unlink()
        self.train = ExampleStore(self._work / "examples")
        self.held_out = ExampleStore(self._work / "held-out")

    def save_info(self) -> None:
        write_atomic(self._work / "run.json", msgspec.json.format(msgspec.json.encode(self.info)))


@contextmanager
def open_run(path: Path, target: TargetModel) -> Iterator[RunFolder]:
    """Make or resume a run, which no other process may then open."""
    work = path / "training"
    lock = FileLock(work / "lock", timeout=0)
    try:
        if not (work / "run.json").exists():
            _require_unused(path, work)
        work.mkdir(parents=True, exist_ok=True)
        # The examples reveal users' prompts. Set on every start, as a copy can lose its mode.
        with suppress(PermissionError):  # Some file systems have no modes.
            work.chmod(0o700)
        lock.acquire()
    except Timeout:
        raise ConfigError(f"Another run is using {path}. Wait for it, or stop it.") from None
    except OSError as error:
        raise ConfigError(f"Cannot write in {path} ({error.strerror}). {_REMEDY}") from error
    try:
        yield RunFolder(path, target)
    finally:
        lock.release()


def _require_unused(path: Path, work: Path) -> None:
    if any((path / name).exists() for name in ("config.json", "model.safetensors")):
        raise ConfigError(
            f"{path} holds a model or a drafter, which would be overwritten. {_REMEDY} To go on "
            "from a drafter, name it with --init."
        )
    # All that a run can leave before its first run.json.
    if {file.name for file in work.glob("*")} - {"lock", f"run.json{PARTIAL}"}:
        raise ConfigError(f"{work} holds files that are not those of a run. {_REMEDY}")


def _read_info(file: Path, fresh: RunInfo) -> RunInfo:
    try:
        fields = json.loads(file.read_bytes())
        if (version := fields["version"]) != FORMAT_VERSION:
            raise ConfigError(
                f"{file} is of version {version!r:.20}, and this Skipstone reads version "
                f"{FORMAT_VERSION}. {_REMEDY}"
            )
        info = msgspec.convert(fields, RunInfo)
    except ConfigError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise ConfigError(f"{file} is damaged ({error}). {_REMEDY}") from error
    if info.fingerprint != fresh.fingerprint:
        raise ConfigError(
            f"The run in {file.parent.parent} began on other weights, those of {info.model!r}. "
            f"{_REMEDY}"
        )
    return info
