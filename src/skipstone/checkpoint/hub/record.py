"""The record of which files Skipstone put in the Hugging Face cache, which other programs share.

Each repository has its own, inside its folder, so that it goes when another program deletes that.
docs/formats.md defines it.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from skipstone.checkpoint.files import read_json
from skipstone.errors import ModelError
from skipstone.storage.atomic import atomic_path

if TYPE_CHECKING:
    from filelock import BaseFileLock

RECORD = "skipstone-downloads.json"
VERSION_KEY, VERSION = "skipstone_downloads_version", 1

_PART = r"(?!\.\.?(?:/|$))[^/\\\0]{1,255}"
_BLOB = re.compile(r"blobs/[0-9a-f]{1,128}")
_IN_SNAPSHOT = re.compile(rf"snapshots/[0-9a-f]{{40}}(?:/{_PART}){{0,32}}")
_REMEDY = "Delete it. `skipstone rm` will then leave the files that are there now."


@dataclass
class DownloadRecord:
    """Paths are relative to `root`, the repository's folder."""

    root: Path
    # With the second at which each was written, which tells it from a later file of that name.
    files: dict[str, int] = field(default_factory=dict)
    begun: dict[str, str] = field(default_factory=dict)  # The blob of each unfinished file.
    names: dict[str, str] = field(default_factory=dict)  # What each `revision:LABEL` last led to.

    @classmethod
    def read(cls, root: Path) -> Self:
        if not (file := root / RECORD).exists():
            return cls(root)
        fields = read_json(file, _REMEDY)
        version = fields.get(VERSION_KEY)
        if type(version) is int and version > VERSION:
            raise ModelError(
                f"{file} was written by a newer Skipstone, in version {version} of its format. "
                "Upgrade to change this repository's files."
            )
        checks = {
            "files": lambda path, time: is_recordable(path) and type(time) is int,
            "begun": lambda path, blob: _is(_IN_SNAPSHOT, path) and _is(_BLOB, blob),
            "names": lambda _, path: _is(_IN_SNAPSHOT, path),
        }
        if type(version) is not int or version != VERSION:
            raise ModelError(f"{file} is damaged: it has no valid {VERSION_KEY}. {_REMEDY}")
        for key, is_valid in checks.items():
            table = fields.get(key)
            if not isinstance(table, dict) or not all(map(is_valid, table, table.values())):
                raise ModelError(f"{file} is damaged: it has no valid {key}. {_REMEDY}")
        return cls(root, *(fields[key] for key in checks))

    def save(self) -> None:
        """The caller holds `repository_lock`."""
        tables = {"files": self.files, "begun": self.begun, "names": self.names}
        self.root.mkdir(parents=True, exist_ok=True)
        with atomic_path(self.root / RECORD) as partial:
            partial.write_text(json.dumps({VERSION_KEY: VERSION, **tables}, indent=1) + "\n")

    def add(self, path: Path) -> None:
        if is_recordable(relative := path.relative_to(self.root).as_posix()):
            self.files[relative] = int(path.lstat().st_mtime)

    def owns(self, path: Path) -> bool:
        """Whether this is still the file that Skipstone wrote."""
        with suppress(OSError, ValueError):
            written = self.files.get(path.relative_to(self.root).as_posix())
            return written == int(path.lstat().st_mtime)
        return False

    def leftovers(self, path: str) -> Iterator[Path]:
        """What the Hub's client had received of an unfinished file when its process was killed."""
        return self.root.glob(f"{self.begun[path]}.*incomplete")


def is_recordable(path: str) -> bool:
    """Only a blob or a file in a snapshot, so that no record can lead out of its folder."""
    return _is(_BLOB, path) or _is(_IN_SNAPSHOT, path)


def repository_lock(root: Path, name: str = "skipstone") -> "BaseFileLock":
    """Held to download or delete. The Hub's client holds the one named for a blob to write that."""
    from filelock import FileLock

    folder = root.parent / ".locks" / root.name
    folder.mkdir(parents=True, exist_ok=True)
    return FileLock(folder / f"{name}.lock", mode=0o664)


def _is(pattern: re.Pattern[str], value: Any) -> bool:
    return isinstance(value, str) and value.isprintable() and bool(pattern.fullmatch(value))
