"""Where a tensor's values lie in a file, so that any part of it can be read directly."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from skipstone.storage.safetensors import TYPES

if TYPE_CHECKING:
    from numpy.typing import NDArray


class DamagedFileError(Exception):
    """Says what is wrong with a file of tensors. Its source adds the file's name and a remedy."""


class StoredTensor(NamedTuple):
    """A strided view of a file, as a NumPy array is of memory. Only `read` touches the file."""

    file: Path
    dtype: str  # As safetensors spells it. The methods need one of `TYPES`.
    shape: tuple[int, ...]
    start: int  # The offset of the first value, in bytes.
    strides: tuple[int, ...]  # In values. None is negative.

    @classmethod
    def row_major(
        cls, file: Path, dtype: str, shape: tuple[int, ...], start: int
    ) -> "StoredTensor":
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(file, dtype, shape, start, strides)

    @property
    def itemsize(self) -> int:
        return TYPES[self.dtype][1]

    @property
    def span(self) -> int:
        """The bytes from its first value to the end of its last."""
        steps = zip(self.shape, self.strides, strict=True)
        return 0 if 0 in self.shape else (1 + sum((n - 1) * s for n, s in steps)) * self.itemsize

    def at(self, index: int) -> "StoredTensor":
        """`tensor[index]`"""
        start = self.start + index * self.strides[0] * self.itemsize
        return StoredTensor(self.file, self.dtype, self.shape[1:], start, self.strides[1:])

    def rows(self, rows: range) -> "StoredTensor":
        """`tensor[start:stop:step]`, for an ascending range."""
        file, dtype, shape, start, strides = self.at(rows.start)
        stride = self.strides[0] * rows.step
        return StoredTensor(file, dtype, (len(rows), *shape), start, (stride, *strides))

    def transposed(self) -> "StoredTensor":
        return self._replace(shape=self.shape[::-1], strides=self.strides[::-1])

    def read(self) -> "NDArray[Any]":
        """A row-major copy. Raises `OSError`, or `DamagedFileError` if the file is cut short.

        Read, not mapped: mapped pages would count as resident memory beside their copy.
        """
        import numpy as np

        if self.dtype.startswith(("BF", "F8")):
            import ml_dtypes  # noqa: F401 (teaches NumPy the types)
        data = np.empty(self.span, np.uint8)
        with self.file.open("rb") as stream:
            stream.seek(self.start)
            if stream.readinto(data.data) != len(data):
                raise DamagedFileError("it ends before its last tensor does")
        strides = tuple(stride * self.itemsize for stride in self.strides)
        values = np.ndarray(self.shape, TYPES[self.dtype][0], data, strides=strides)
        return np.asarray(values, order="C")
