"""The rows that entered each product in calibration. They take gigabytes, so they wait on disk."""

from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np
from numpy.typing import NDArray

import skipstone._core as _core
from skipstone.graph.plan import Product

# The first position has a few huge activations, and every later one attends to it. So it counts as
# this many positions.
FIRST_WEIGHT = 25
_ROWS_AT_ONCE = 1024


class Recording:
    def __init__(self, file: IO[bytes], products: Iterable[Product]) -> None:
        self._file = file
        self.observers = {p.name: _core.Observer(p.source.width, keeps_rows=True) for p in products}
        self._first: dict[str, bytes] = {}
        # The offset and length of each run of a product's rows.
        self._runs: dict[str, list[tuple[int, int]]] = {name: [] for name in self.observers}

    def end_first_position(self) -> None:
        for name, observer in self.observers.items():
            observer.power[:] *= FIRST_WEIGHT
            self._first[name] = observer.take_rows()

    def first_rows(self, product: Product) -> NDArray[np.uint8]:
        rows = np.frombuffer(self._first[product.name], np.uint8)
        return rows.reshape(-1, 2 * product.source.width)

    def spill(self) -> None:
        """Move what the observers have seen to the file."""
        for name, observer in self.observers.items():
            if rows := observer.take_rows():
                self._runs[name].append((self._file.seek(0, 2), len(rows)))
                self._file.write(rows)

    def rows(self, product: Product) -> Iterator[NDArray[np.uint8]]:
        """The other positions' rows, in blocks, in order. All rows are bfloat16, as bytes."""
        row_bytes = 2 * product.source.width
        block_bytes, waiting = _ROWS_AT_ONCE * row_bytes, bytearray()
        for offset, length in self._runs[product.name]:
            self._file.seek(offset)
            waiting += self._file.read(length)
            while len(waiting) >= block_bytes:
                block, waiting = waiting, waiting[block_bytes:]
                yield np.frombuffer(block, np.uint8, block_bytes).reshape(-1, row_bytes)
        if waiting:
            yield np.frombuffer(waiting, np.uint8).reshape(-1, row_bytes)
