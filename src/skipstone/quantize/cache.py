"""Packed weights on disk: written once, atomically, and mapped by every later start.

A file is in the safetensors format, but is never parsed. Its header follows from the layout, so it
is used only if its header and size are exactly as expected, and is otherwise packed again. The
weights have no checksum, which every start would have to read them all for; a file gets its name
only once it is whole and on disk.
"""

import errno
import hashlib
import json
import logging
import mmap
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from skipstone.errors import ConfigError, OutOfMemoryError
from skipstone.storage.cache_dir import cache_dir

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from skipstone.quantize.layout import Arrays, Layout

# Raise it whenever the same checkpoint would pack to other bytes, or the kernels read them anew.
FORMAT_VERSION = 1
_MADV_COLLAPSE = 25
_PLACE_DIGITS = 12
# A model's folder may only seem gone: its disk is unplugged, or it is another container's.
_GRACE_S = 7 * 24 * 3600


class PackedFile:
    """One model folder's packed weights in one format. A changed checkpoint replaces them."""

    def __init__(self, layout: "Layout") -> None:
        self._layout = layout
        self._header = _header(layout)
        folder = layout.checkpoint.folder.resolve()
        # A Hub download lies in models--owner--name/snapshots/revision.
        name = folder.parent.parent.name if folder.parent.name == "snapshots" else folder.name
        label = re.sub(r"[^A-Za-z0-9.]+", "-", name.removeprefix("models--"))[-80:].strip("-.")
        label += "-mtp" if layout.plan.head.borrowed else ""  # A head from the same folder.
        place = hashlib.sha256(os.fsencode(folder)).hexdigest()[:_PLACE_DIGITS]
        self.path = cache_dir() / f"{label}-{place}-{layout.quantization}.safetensors"

    def load(self, pack: Callable[[], Iterable[tuple[str, "NDArray[Any]"]]]) -> "Arrays":
        """Map the file, first writing what `pack` yields if it is absent, stale or cut short."""
        try:
            return self._map() or self._rebuild(pack)
        except OSError as error:
            weights = f"{self._layout.nbytes / 1e6:,.0f} MB of packed weights"
            if error.errno == errno.ENOMEM:
                raise OutOfMemoryError(
                    f"The system refused to map {weights}. Raise the limit on the process's "
                    "address space, or choose a smaller model."
                ) from error
            full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            raise ConfigError(
                f"Cannot keep {weights} in {self.path.parent}: {error.strerror or error}. "
                f"{'Make room there' if full else 'Check that you may write there'}, or set "
                "SKIPSTONE_CACHE to another folder."
            ) from error

    def _map(self) -> "Arrays | None":
        import numpy as np

        if not self.path.is_file():
            return None
        with self.path.open("rb") as file:
            offset = len(self._header)
            whole = os.fstat(file.fileno()).st_size == offset + self._layout.nbytes
            if not whole or file.read(offset) != self._header:
                return None
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        _prefer_huge_pages(mapped)
        arrays = {}
        for name, slot in self._layout.slots.items():
            arrays[name] = np.ndarray(slot.shape, slot.dtype, mapped, offset)
            offset += slot.nbytes
        return arrays

    def _rebuild(self, pack: Callable[[], Iterable[tuple[str, "NDArray[Any]"]]]) -> "Arrays":
        self.path.parent.mkdir(parents=True, exist_ok=True)
        _remove_orphans(self.path.parent)
        # The lock dies with its process, and the next start overwrites what a killed one left.
        partial = self.path.with_suffix(".partial")
        with _locked(self.path.with_suffix(".lock")):
            if arrays := self._map():  # Another start has just packed it.
                return arrays
            try:
                with partial.open("wb") as file:
                    file.write(self._header)
                    for _, array in pack():
                        file.write(array.data)
                    file.flush()
                    os.fsync(file.fileno())
                partial.replace(self.path)
            finally:
                partial.unlink(missing_ok=True)
            source = os.fsencode(self._layout.checkpoint.folder.resolve())
            self.path.with_suffix(".source").write_bytes(source)
            if arrays := self._map():
                return arrays
        raise OSError("the file changed as it was written")


def _prefer_huge_pages(mapped: mmap.mmap) -> None:
    """Weights stream faster from them. Only newer Linux file systems can; others say no."""
    if sys.platform == "linux":
        # The first is for what is read from disk now, and the second for what is already cached.
        for advice in (mmap.MADV_HUGEPAGE, _MADV_COLLAPSE):
            with suppress(OSError):
                mapped.madvise(advice)


def _remove_orphans(cache: Path) -> None:
    """Remove packed files that have long been unread, and whose model's folder is gone."""
    # The folder may be one that also holds the user's files.
    for note in cache.glob(f"*-{'[0-9a-f]' * _PLACE_DIGITS}-*.source"):
        packed = note.with_suffix(".safetensors")
        with suppress(OSError, ValueError):
            stat = packed.stat()
            idle = time.time() - max(stat.st_atime, stat.st_mtime) > _GRACE_S
            if idle and not Path(os.fsdecode(note.read_bytes())).exists():
                packed.unlink()
                note.unlink()


@contextmanager
def _locked(file: Path) -> Iterator[None]:
    from filelock import FileLock, Timeout

    lock = FileLock(file)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        logging.getLogger("skipstone").warning("Waiting for another process to pack this model.")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _header(layout: "Layout") -> bytes:
    metadata = {"version": str(FORMAT_VERSION), "checkpoint": layout.checkpoint.fingerprint}
    entries: dict[str, object] = {"__metadata__": metadata}
    offset = 0
    for name, slot in layout.slots.items():
        dtype = "U8" if slot.dtype.itemsize == 1 else "F32"
        bounds = (offset, offset + slot.nbytes)
        entries[name] = {"dtype": dtype, "shape": slot.shape, "data_offsets": bounds}
        offset += slot.nbytes
    text = json.dumps(entries).encode()
    text += b" " * (-(len(text) + 8) % 64)  # So that every vector lies within one cache line.
    return len(text).to_bytes(8, "little") + text
