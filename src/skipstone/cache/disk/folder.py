"""The prefix cache's folder: private to its user, limited in size, and shared without locks.

A file's modification time says when it was last used. A sequence gives all its pages one time, so
no page is older than those that follow it. Eviction takes the oldest files, and of those the
deepest first, which shortens prefixes from their ends and never leaves a gap.

Nothing is synced to disk. A file that a power cut tears fails its checksum, and is written again.
"""

import fcntl
import os
import re
import secrets
import stat
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from skipstone.cache.disk.format import (
    FILE_NAME,
    HEADER_BYTES,
    Bytes,
    Name,
    encode_header,
    read_into,
)
from skipstone.cache.store import DiskStats
from skipstone.errors import ConfigError

# The files lie one level down, so that they are private whatever the given folder's mode is.
SUBFOLDER = "skipstone-prefixes"
_PARTIAL_NAME = re.compile(FILE_NAME.pattern + r"\.[0-9a-f]{16}\.partial")
# A process lists the folder again once it has written this share of the limit, and so learns what
# the others wrote. Eviction frees as much, so that a full folder is not listed for every file.
_SHARE_BETWEEN_SCANS = 1 / 32
# A time further ahead than this is a wrong clock's, and would keep its file from being evicted.
_MAX_CLOCK_SKEW_NS = 3600 * 10**9
# Links are not followed, and opening a named pipe does not wait.
_READ_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK


class _Rank(NamedTuple):
    """The least is evicted first."""

    used_at_ns: int
    negative_depth: int


class PrefixFolder:
    """One thread may call `read` while another calls the rest."""

    def __init__(self, path: Path, limit_bytes: int) -> None:
        self.stats = DiskStats(limit_bytes=limit_bytes)
        self._allowance_bytes = 0  # What may be written before the next scan.
        try:
            self.path = path.expanduser().absolute() / SUBFOLDER
            self._create()
        except (OSError, RuntimeError, ValueError) as error:
            cause = str(getattr(error, "strerror", None) or error).rstrip(".")
            if isinstance(error, FileExistsError):  # "File exists" would read as if it must be new.
                cause = f"{error.filename} is not a folder"
            raise ConfigError(
                f"Cannot keep the prefix cache in {path}: {cause}. Give `prefix_cache_dir` "
                "(--prefix-cache-dir) a folder that you may write to."
            ) from error

    def read(self, name: Name, data: Bytes) -> bool:
        """Fill `data` from the file, and say whether that was there and sound."""
        try:
            descriptor = os.open(self.path / name.file_name, _READ_FLAGS)
        except (FileNotFoundError, NotADirectoryError):
            return False
        except OSError:
            self.stats.damaged_files += 1
            return False
        try:
            with suppress(OSError):
                if _is_own(os.fstat(descriptor)):
                    with open(descriptor, "rb", closefd=False) as file:
                        if read_into(file, name, data):
                            return True
        finally:
            os.close(descriptor)
        self.stats.damaged_files += 1
        return False

    def touch(self, name: Name, used_at_ns: int) -> bool:
        """Record a use of the file, and say whether it is there."""
        path = self.path / name.file_name
        try:
            if not _is_own(found := path.lstat()):
                return False
            if _used_at_ns(found) < used_at_ns:
                os.utime(path, ns=(used_at_ns, used_at_ns))
        except FileNotFoundError:
            return False
        return True

    def write(self, name: Name, data: Bytes, used_at_ns: int) -> bool:
        """Store a file whole or not at all. False if the limit is taken up by worthier files."""
        path, size = self.path / name.file_name, HEADER_BYTES + data.size
        replaced_bytes = 0
        with suppress(FileNotFoundError):
            if not _is_own(found := path.lstat()):
                return False
            used_at_ns, replaced_bytes = max(used_at_ns, _used_at_ns(found)), found.st_size
        added_bytes = size - replaced_bytes
        if added_bytes > self._allowance_bytes or not self.path.is_dir():
            self._make_room(added_bytes, _Rank(used_at_ns, -name.depth))
            if added_bytes > self._allowance_bytes:
                return False
        partial = path.with_name(f"{path.name}.{secrets.token_hex(8)}.partial")
        try:
            with open(partial, "xb", opener=_open_private) as file:
                with suppress(OSError):  # Not every file system has locks.
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                file.writelines((encode_header(name, data), data.data))
                file.flush()
                os.utime(partial, ns=(used_at_ns, used_at_ns))
                partial.replace(path)
        except FileNotFoundError:  # Removed under us, by the user or by another process's scan.
            return False
        except OSError:
            partial.unlink(missing_ok=True)
            raise
        self._allowance_bytes -= added_bytes
        self.stats.used_bytes += added_bytes
        self.stats.written_bytes += size
        return True

    def tidy(self) -> None:
        """Remove what killed writers left, and what is over the limit."""
        self._make_room(0, None)

    def _create(self) -> None:
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        self.path.mkdir(0o700, exist_ok=True)
        found = self.path.lstat()
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid():
            raise PermissionError(f"its {SUBFOLDER} is a link, or belongs to another user")
        if stat.S_IMODE(found.st_mode) != 0o700:
            self.path.chmod(0o700)

    def _make_room(self, needed_bytes: int, newcomer: _Rank | None) -> None:
        """Evict files that rank below the `newcomer`, if it does not fit as things are."""
        self._create()
        files, limit = self._scan(), self.stats.limit_bytes
        used = sum(size for _, size, _ in files)
        step = max(needed_bytes, int(limit * _SHARE_BETWEEN_SCANS))
        if used + needed_bytes > limit:
            for rank, size, path in sorted(files):
                if used + step <= limit or (newcomer and rank >= newcomer):
                    break
                Path(path).unlink(missing_ok=True)
                used -= size
                self.stats.evicted_bytes += size
        self.stats.used_bytes = used
        self._allowance_bytes = max(0, min(step, limit - used))

    def _scan(self) -> list[tuple[_Rank, int, str]]:
        """The rank, size and path of each file of ours. Abandoned partial files are removed."""
        files = []
        with os.scandir(self.path) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):  # Another process has just removed it.
                    if not _is_own(found := entry.stat(follow_symlinks=False)):
                        continue
                    if match := FILE_NAME.fullmatch(entry.name):
                        rank = _Rank(_used_at_ns(found), -int(match["depth"]))
                        files.append((rank, found.st_size, entry.path))
                    elif _PARTIAL_NAME.fullmatch(entry.name):
                        _remove_if_abandoned(Path(entry.path))
        return files


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _is_own(found: os.stat_result) -> bool:
    return stat.S_ISREG(found.st_mode) and found.st_uid == os.geteuid()


def _used_at_ns(found: os.stat_result) -> int:
    return found.st_mtime_ns if found.st_mtime_ns < time.time_ns() + _MAX_CLOCK_SKEW_NS else 0


def _remove_if_abandoned(partial: Path) -> None:
    """A writer's lock dies with it. Where there are no locks, a live one loses this one file."""
    try:
        with partial.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return
    except OSError:
        pass
    partial.unlink()
