"""How the bytes of pages and snapshots pass between a back end's memory and a file's data."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from skipstone.cache.disk.format import Bytes


class CacheMemory(Protocol):
    """Writable views of a back end's own memory. Any thread may ask for them during a pass."""

    def page(self, page: int) -> Sequence[Bytes]: ...

    def snapshot(self, slot: int) -> Sequence[Bytes]:
        """A recurrent state, or a window page. Empty for a model that has neither."""

    def on_page_restored(self, page: int) -> None:
        """The page's views have been overwritten, so whatever else it holds is stale."""


def size_of(views: Sequence[Bytes]) -> int:
    return sum(view.size for view in views)


def gather(views: Sequence[Bytes]) -> Bytes:
    return np.concatenate(views, axis=None)


def scatter(data: Bytes, views: Sequence[Bytes]) -> None:
    start = 0
    for view in views:
        view[...] = data[start : start + view.size].reshape(view.shape)
        start += view.size
