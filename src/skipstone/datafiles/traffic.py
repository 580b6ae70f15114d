"""The traffic log: a line of JSON for each finished reply, for `skipstone train` to learn from."""

import contextlib
import json
import logging
import os
import stat
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from skipstone.errors import ConfigError

logger = logging.getLogger(__name__)

VERSION_KEY, FORMAT_VERSION = "skipstone_traffic_version", 1
_LINE_PREFIX = f'{{"{VERSION_KEY}":'.encode()
_MAX_QUEUED_LINES = 4096  # Past this, lines are dropped, so a slow disk stalls no reply.
_BLOCK_BYTES = 2**16


class TrafficLog:
    """Appends to `path` on a background thread. Thread-safe."""

    def __init__(self, path: Path) -> None:
        self._path, self._failing = path, False
        try:
            self._fd = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
            if not _LINE_PREFIX.startswith(os.pread(self._fd, len(_LINE_PREFIX), 0)):
                os.close(self._fd)
                raise ConfigError(f"{path} exists and is not a traffic log. Name a new file.")
            self._drop_torn_line()
            self._make_private()
        except OSError as error:
            raise ConfigError(
                f"Cannot record in {path} ({error.strerror}). Name a file that can be written."
            ) from error
        self._queue_space = threading.Semaphore(_MAX_QUEUED_LINES)
        self._writer = ThreadPoolExecutor(1, "skipstone-record")

    def add(self, model: str, prompt: Sequence[int], reply: Sequence[int]) -> None:
        if self._queue_space.acquire(blocking=False):
            self._writer.submit(self._write, model, prompt, reply)
        else:
            self._warn("the disk is too slow")

    def close(self) -> None:
        self._writer.shutdown()
        os.close(self._fd)

    def _write(self, model: str, prompt: Sequence[int], reply: Sequence[int]) -> None:
        ids = {"input_ids": list(prompt), "output_ids": list(reply)}
        record = {VERSION_KEY: FORMAT_VERSION, "model": model, **ids}
        line = json.dumps(record, separators=(",", ":")).encode() + b"\n"
        try:
            while line:
                line = line[os.write(self._fd, line) :]
            self._failing = False
        except OSError as error:
            self._warn(error.strerror)
            with contextlib.suppress(OSError):
                self._drop_torn_line()
        finally:
            self._queue_space.release()

    def _make_private(self) -> None:
        """Token ids reveal the text, and `touch` or log rotation makes world-readable files."""
        mode = os.fstat(self._fd).st_mode
        if stat.S_ISREG(mode) and mode & 0o077:
            try:
                os.fchmod(self._fd, mode & 0o700)
            except OSError as error:
                logger.warning("Other users may read %s: %s.", self._path, error.strerror)

    def _drop_torn_line(self) -> None:
        """Cut off a line that a crash or a full disk left unfinished: it would spoil the next."""
        end = size = os.fstat(self._fd).st_size
        while end:
            start = max(0, end - _BLOCK_BYTES)
            kept = os.pread(self._fd, end - start, start).rfind(b"\n") + 1
            end = start + kept
            if kept:
                break
        if end < size:
            os.ftruncate(self._fd, end)

    def _warn(self, reason: str | None) -> None:
        if not self._failing:
            logger.warning("Some replies are not being recorded in %s: %s.", self._path, reason)
        self._failing = True
