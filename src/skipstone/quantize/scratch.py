"""Room on disk for what quantizing a large model cannot keep in memory."""

import mmap
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from skipstone.errors import ConfigError
from skipstone.quantize.layout import Arrays
from skipstone.storage.cache_dir import cache_dir


@contextmanager
def scratch_file() -> Iterator[IO[bytes]]:
    """A file with no name, so that nothing is left however the process ends.

    It is in the cache folder, because the system's temporary folder is often in RAM.
    """
    folder = cache_dir()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            yield file
    except OSError as error:
        raise ConfigError(
            f"Quantizing needs scratch space in {folder}: {error.strerror or error}. Make room "
            "there, or set SKIPSTONE_CACHE to another folder."
        ) from error


def spill_arrays(arrays: Iterable[tuple[str, NDArray[Any]]]) -> Arrays:
    """The same arrays, mapped from a file that lasts as long as they do.

    Arrays that follow one another under one name are the rows of one array.
    """
    specs: dict[str, tuple[tuple[int, ...], np.dtype[Any], int]] = {}
    with scratch_file() as file:
        for name, array in arrays:
            (rows, *_), _, at = specs.get(name, ((0,), None, file.tell()))
            specs[name] = ((rows + len(array), *array.shape[1:]), array.dtype, at)
            file.write(array.data)
        file.flush()
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return {name: np.ndarray(shape, kind, mapped, at) for name, (shape, kind, at) in specs.items()}
