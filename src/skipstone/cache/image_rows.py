"""The rows that a vision tower has made of tiles, for as long as there is room for them."""

from collections import OrderedDict
from collections.abc import Collection
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

IMAGE_CACHE_BYTES = 128 * 2**20  # About 50 images of SmolVLM-256M, or of Gemma 3 4B.

# A cache salt and an `ImageRun.key`. Salts share no rows, since speed would reveal a hit.
RowsKey: TypeAlias = tuple[str | None, int]


class ImageRowsCache:
    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.used_bytes = 0
        self._rows: OrderedDict[RowsKey, NDArray[np.float32]] = OrderedDict()  # Oldest use first.
        self._pinned: Collection[RowsKey] = ()

    def __contains__(self, key: RowsKey) -> bool:
        return key in self._rows

    @property
    def pinned_bytes(self) -> int:
        return sum(self._rows[key].nbytes for key in self._pinned if key in self._rows)

    def get(self, key: RowsKey) -> NDArray[np.float32]:
        self._rows.move_to_end(key)
        return self._rows[key]

    def add(self, key: RowsKey, rows: NDArray[np.float32]) -> None:
        """The new rows stay at least until the next `add` or `pin`, whatever their size."""
        if key not in self._rows:
            self.used_bytes += rows.nbytes
            self._evict()
            self._rows[key] = rows

    def pin(self, keys: Collection[RowsKey]) -> None:
        """Until the next call, these are not evicted, even if the cache is over its limit."""
        self._pinned = keys
        self._evict()

    def _evict(self) -> None:
        if self.used_bytes > self.limit_bytes:
            for key in [key for key in self._rows if key not in self._pinned]:
                if self.used_bytes > self.limit_bytes:
                    self.used_bytes -= self._rows.pop(key).nbytes
