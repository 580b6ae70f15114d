"""Packed weights on disk: written once, atomically, and mapped by every later start.

A file is in the safetensors format, but is never parsed. Its header follows from the layout, so it
is used only if its header, its size and its checksum are as expected, and is otherwise packed
again. A file gets its name only once it is complete and on disk.
"""

import errno
import hashlib
import logging
import mmap
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from skipstone.checkpoint.gguf.source import GgufSource
from skipstone.checkpoint.source import TensorSource
from skipstone.errors import OutOfMemoryError
from skipstone.quantize.checksum import checksum
from skipstone.quantize.layout import Arrays, Layout, WeightLayout
from skipstone.storage.atomic import PARTIAL, atomic_path
from skipstone.storage.cache_dir import cache_dir, cannot_keep
from skipstone.storage.safetensors import encode_header

# Raise it whenever the same checkpoint would pack to other bytes, or kernels read them otherwise.
FORMAT_VERSION = 1
_MADV_COLLAPSE = 25
_HASH_DIGITS = 12
_DIGEST_SUFFIX, _CHECKSUM_SUFFIX = ".sha256", ".sum"
# A model's folder may only seem gone: its disk is unplugged, or it is another container's.
_ORPHAN_GRACE_S = 7 * 24 * 3600


class _Note(NamedTuple):
    """A hash of a packed file, kept beside it. It counts only while its `stamp` is the file's."""

    path: Path
    stamp: str
    digits: int

    def read(self) -> str | None:
        pattern = f"{self.stamp} ([0-9a-f]{{{self.digits}}})\n"
        with suppress(OSError, UnicodeError):
            if noted := re.fullmatch(pattern, self.path.read_text()):
                return noted[1]
        return None

    def write(self, value: str) -> None:
        with suppress(OSError):  # The cache may be read-only, as in a container's image.
            self.path.write_text(f"{self.stamp} {value}\n")


class PackedFile:
    """One model's packed weights in one format. A changed checkpoint replaces them."""

    def __init__(
        self, layout: WeightLayout, calibrated_on: Layout | None = None, preload: bool = True
    ) -> None:
        """An EAGLE head's bytes also depend on the target that it is `calibrated_on`.

        Without `preload`, the weights take no memory until they are first read.
        """
        self._layout, self._preload = layout, preload
        self._mapped: tuple[mmap.mmap, int] | None = None  # With the file's modification time.
        self._damaged = False
        origin, fingerprint = origin_of(layout.tensors), layout.fingerprint
        key = os.fsencode(origin)
        if target := calibrated_on:
            key += os.fsencode(f"\0{origin_of(target.tensors)}\0{target.quantization}")
            key += target.plan.kv_cache_dtype.encode()
            # With LongRoPE, the target's frequencies depend on max_model_len.
            state = (fingerprint, target.fingerprint, target.plan.attention_ops[0].rope)
            fingerprint = hashlib.sha256(repr(state).encode()).hexdigest()[: len(fingerprint)]
        metadata = {"version": str(FORMAT_VERSION), "checkpoint": fingerprint}
        # Aligned so that every SIMD vector lies within one cache line.
        self._header = encode_header(layout.specs, metadata, alignment=64)
        self._stamp = hashlib.sha256(self._header).hexdigest()
        self._tables = _locate_tables(layout, len(self._header))
        # A Hub download lies in models--owner--name/snapshots/revision.
        name = origin.parent.parent.name if origin.parent.name == "snapshots" else origin.name
        label = re.sub(r"[^A-Za-z0-9.]+", "-", name.removeprefix("models--"))[-80:].strip("-.")
        label += f"-{layout.part}" if layout.part else ""
        digest = hashlib.sha256(key).hexdigest()[:_HASH_DIGITS]
        self.path = cache_dir() / f"{label}-{digest}-{layout.quantization}.safetensors"

    def load(self, pack: Callable[[], Iterable[tuple[str, NDArray[Any]]]]) -> Arrays:
        """Map the file, first writing what `pack` yields if it is absent, stale or damaged."""
        try:
            return self._map() or self._rebuild(pack)
        except OSError as error:
            weights = f"{self._layout.nbytes / 1e6:,.0f} MB of packed weights"
            if error.errno == errno.ENOMEM:
                raise OutOfMemoryError(
                    f"The system refused to map {weights}. Raise the limit on the process's "
                    "address space, or choose a smaller model."
                ) from error
            raise cannot_keep(weights, self.path.parent, error) from error

    def digest(self) -> str:
        """The SHA-256 of the loaded weights, which is the same for any copy of the model.

        The first call reads them all, and leaves a note beside the file for later starts.
        """
        assert self._mapped
        mapped, mtime_ns = self._mapped
        note = _Note(self.path.with_suffix(_DIGEST_SUFFIX), f"{self._stamp} {mtime_ns}", digits=64)
        if noted := note.read():
            return noted
        mapped.madvise(mmap.MADV_NORMAL)  # Without read-ahead, a lookup table would take minutes.
        digest = hashlib.sha256(memoryview(mapped)[len(self._header) :]).hexdigest()
        _advise(mapped, self._tables, self._preload)
        note.write(digest)
        return digest

    def _map(self) -> Arrays | None:
        if not self.path.is_file():
            return None
        with self.path.open("rb") as file:
            offset = len(self._header)
            stat = os.fstat(file.fileno())
            complete = stat.st_size == offset + self._layout.nbytes
            if not complete or file.read(offset) != self._header:
                return None
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            _advise(mapped, self._tables, self._preload)
            self._damaged = not self._is_intact(file, mapped)
        if self._damaged:
            return None
        self._mapped = mapped, stat.st_mtime_ns
        arrays = {}
        for name, spec in self._layout.specs.items():
            arrays[name] = np.ndarray(spec.shape, spec.numpy_type, mapped, offset)
            offset += spec.nbytes
        return arrays

    def _is_intact(self, file: BinaryIO, mapped: mmap.mmap) -> bool:
        """The checksum is in a note beside the file. A file that has none yet is given one."""
        note = _Note(self.path.with_suffix(_CHECKSUM_SUFFIX), self._stamp, digits=8)
        noted = note.read()
        if not (noted or os.fstat(file.fileno()).st_nlink):
            return False  # Another start has removed this file, and then its note.
        if sys.platform == "linux":
            # Read-ahead would cache a table in pieces that are mapped whole.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        found = checksum(file, mapped, self._tables if self._preload else range(len(mapped)))
        if noted:
            return noted == found
        note.write(found)
        return True

    def _rebuild(self, pack: Callable[[], Iterable[tuple[str, NDArray[Any]]]]) -> Arrays:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        _remove_orphans(self.path.parent)
        with _locked(self.path.with_suffix(".lock")):
            if arrays := self._map():  # Another start has just packed it.
                return arrays
            if self._damaged:
                message = "%s is damaged, so it is packed again. If that recurs, check the disk."
                logging.getLogger("skipstone").warning(message, self.path)
            # The lock dies with its process, and the next start overwrites what a killed one left.
            partial = self.path.with_suffix(PARTIAL)
            self.path.with_suffix(_DIGEST_SUFFIX).unlink(missing_ok=True)
            with atomic_path(self.path, partial), partial.open("wb") as file:
                file.write(self._header)
                file.writelines(array.data for _, array in pack())
                # In this order, so that a damaged file is never trusted for having no note.
                self.path.unlink(missing_ok=True)
                self.path.with_suffix(_CHECKSUM_SUFFIX).unlink(missing_ok=True)
            if self._tables and sys.platform == "linux":
                # What was just written is cached in pieces of megabytes, which are mapped whole.
                with self.path.open("rb") as written:
                    extent = self._tables.start, len(self._tables)
                    os.posix_fadvise(written.fileno(), *extent, os.POSIX_FADV_DONTNEED)
            source = os.fsencode(origin_of(self._layout.tensors))
            self.path.with_suffix(".source").write_bytes(source)
            if arrays := self._map():
                return arrays
        raise OSError("the file changed as it was written")


def origin_of(tensors: TensorSource) -> Path:
    """The model's folder, or its GGUF file, which several of Ollama's names may share."""
    return tensors.files[0] if isinstance(tensors, GgufSource) else tensors.folder.resolve()


def _locate_tables(layout: WeightLayout, offset: int) -> range:
    """The bytes of the file that hold sparse lookup tables."""
    names = {name for table in layout.sparse_tables for name in table.specs}
    for name in takewhile(lambda name: name not in names, layout.specs):
        offset += layout.specs[name].nbytes
    return range(offset, offset + layout.nbytes - layout.resident_bytes)


def _advise(mapped: mmap.mmap, tables: range, preload: bool) -> None:
    """Weights are read faster from huge pages. Only newer Linux file systems offer them.

    In a lookup table, those and read-ahead would bring in dozens of rows for each one used.
    """
    if sys.platform != "linux":
        return
    # The first is for what is read from disk now, and the second for what is already cached.
    dense = (mmap.MADV_HUGEPAGE, _MADV_COLLAPSE) if preload else (mmap.MADV_HUGEPAGE,)
    sparse = (mmap.MADV_RANDOM,)
    bounds = (0, tables.start, tables.stop, len(mapped))
    for (start, end), advices in zip(pairwise(bounds), (dense, sparse, dense), strict=True):
        start += -start % mmap.PAGESIZE
        for advice in advices if start < end else ():
            with suppress(OSError):
                mapped.madvise(advice, start, end - start)


def _remove_orphans(cache: Path) -> None:
    """Remove packed files that have long been unread, and whose model is gone."""
    # The folder may be one that also holds the user's files.
    for note in cache.glob(f"*-{'[0-9a-f]' * _HASH_DIGITS}-*.source"):
        packed = note.with_suffix(".safetensors")
        with suppress(OSError, ValueError):
            stat = packed.stat()
            idle = time.time() - max(stat.st_atime, stat.st_mtime) > _ORPHAN_GRACE_S
            if idle and not Path(os.fsdecode(note.read_bytes())).exists():
                packed.unlink()
                for suffix in (note.suffix, _DIGEST_SUFFIX, _CHECKSUM_SUFFIX):
                    note.with_suffix(suffix).unlink(missing_ok=True)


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
