"""Small model folders in the cache, made for models that do not come as a folder of their own.

A derived folder holds a config and a tokenizer, and a marker that names the user's files, in which
the weights stay. It keeps its path when it is rebuilt, so new packed weights replace the old.
"""

import hashlib
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from skipstone.checkpoint.fingerprint import fingerprint
from skipstone.errors import ConfigError, ModelError
from skipstone.storage.atomic import atomic_path
from skipstone.storage.cache_dir import cache_dir

# A file may only seem gone: its disk is unplugged, or it is another container's.
_ORPHAN_GRACE_S = 7 * 24 * 3600
_MARKER_SUFFIX = ".derived.json"


class Marker(NamedTuple):
    version: int
    name: str  # What the user calls the model. Messages use it in place of the folder.
    inputs: list[Path]
    settings: dict[str, Any]
    fingerprint: str


def marker_name(kind: str) -> str:
    """The file that a `TensorSource` of this kind lists in its `MARKERS`."""
    return kind + _MARKER_SUFFIX


def derive_folder(
    kind: str,
    version: int,
    name: str,
    inputs: Sequence[Path],
    write: Callable[[Path], None],
    settings: Mapping[str, Any] | None = None,
) -> Path:
    """The folder that `write` fills from the files `inputs`, which is whole or absent.

    There is one for each `kind`, `name` and first input. `write` is called again only if `version`,
    the inputs or the JSON `settings` have changed.
    """
    # A link keeps its own name, since those of the Hub's cache lead to files named by a hash.
    inputs = [path.parent.resolve() / path.name for path in inputs]
    try:
        marker = Marker(version, name, inputs, dict(settings or {}), fingerprint(None, inputs))
    except OSError as error:
        raise ModelError(
            f"Cannot read {error.filename or name}: {error.strerror}. Check the path and its "
            "permissions."
        ) from error
    label = re.sub(r"[^A-Za-z0-9.]+", "-", name.rpartition("/")[2])[-60:].strip("-.") or kind
    digest = hashlib.sha256(os.fsencode(f"{kind}\0{name}\0{inputs[0]}")).hexdigest()
    folder = _root() / f"{label}-{digest[:12]}"
    file = folder / marker_name(kind)
    content = json.dumps(marker._asdict(), sort_keys=True, default=os.fspath).encode()
    if _holds(file, content):
        return folder

    from filelock import FileLock

    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.parent / ".lock"):
            if not _holds(file, content):  # Another start may just have written it.
                _remove_orphans()
                with atomic_path(folder, folder.parent / ".partial") as partial:
                    shutil.rmtree(partial, ignore_errors=True)  # What a killed start left.
                    partial.mkdir()
                    write(partial)
                    (partial / file.name).write_bytes(content)
                    _remove(folder)
    except OSError as error:
        raise ConfigError(
            f"Cannot keep the settings of {name} in {folder.parent}: {error.strerror or error}. "
            "Check that you may write there and that it has room, or set SKIPSTONE_CACHE to "
            "another folder."
        ) from error
    return folder


def read_marker(folder: Path) -> Marker | None:
    """None, unless this is a derived folder."""
    for file in folder.glob(marker_name("*")):
        # A marker names any file on the machine, so one that came with a download does not count.
        if folder.resolve().parent != _root().resolve():
            return None
        with suppress(OSError, ValueError, TypeError, RecursionError):
            marker = Marker(**json.loads(file.read_bytes()))
            return marker._replace(inputs=[Path(path) for path in marker.inputs])
    return None


def display_name(folder: Path) -> str:
    """What a message calls the model in any folder."""
    return marker.name if (marker := read_marker(folder)) else str(folder)


def derived_folders() -> Iterator[tuple[Path, Marker]]:
    for folder in sorted(_root().glob("[!.]*")):
        if marker := read_marker(folder):
            yield folder, marker


def remove_derived(folder: Path) -> None:
    from filelock import FileLock

    with FileLock(folder.parent / ".lock"):
        _remove(folder)


def _root() -> Path:
    return cache_dir() / "derived"


def _holds(file: Path, content: bytes) -> bool:
    try:
        return file.read_bytes() == content
    except OSError:
        return False


def _remove(folder: Path) -> None:
    """The marker goes first, so that a folder that is half removed is never used."""
    for file in folder.glob(marker_name("*")):
        file.unlink()
    with suppress(FileNotFoundError):
        shutil.rmtree(folder)


def _remove_orphans() -> None:
    """Remove folders that have long been unread, and whose first input is gone."""
    for folder, marker in derived_folders():
        with suppress(OSError):
            stat = (folder / "config.json").stat()  # The marker has just been read.
            idle = time.time() - max(stat.st_atime, stat.st_mtime) > _ORPHAN_GRACE_S
            if idle and not any(path.exists() for path in marker.inputs[:1]):
                _remove(folder)
