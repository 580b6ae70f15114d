"""Scales that are stored [outputs, inputs], with one for each block of a matrix."""

import math
from collections.abc import Collection, Iterable

from skipstone.checkpoint.schemes.matrix import Array, Layer, find_block
from skipstone.checkpoint.stored import StoredTensor


class ScaleGrid:
    """A block is the whole matrix, a row, a group of a row's inputs, or a tile of several rows."""

    def __init__(
        self,
        layer: Layer,
        part: str,
        dtypes: Collection[str],
        shape: tuple[int, int],
        declared: Iterable[tuple[int, int]],
    ) -> None:
        self._layer, self.stored = layer, layer.require(part, dtypes)
        # Writers add and drop axes of size 1: [], [outputs] and [tiles, 1, tiles, 1] all occur.
        rows, *others = self.stored.shape or (1,)
        self._shape = rows, math.prod(others)
        if (block := find_block(shape, self._shape, declared)) is None:
            raise layer.misshapen(part)
        self.block = block

    def read(self, rows: range, stored: StoredTensor | None = None) -> Array:
        """[rows, groups] of the scales, or of another tensor of the same shape."""
        import numpy as np

        stored = stored or self.stored
        if self.block[0] == 1 and stored.shape:
            return self._layer.load(stored.rows(rows)).reshape(len(rows), self._shape[1])
        grid = self._layer.load(stored).reshape(self._shape)
        return grid[np.arange(rows.start, rows.stop) // self.block[0]]
