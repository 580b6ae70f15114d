"""One model's way from a request's images to tiles, in two steps.

`open` gets the files and reads their headers, which is enough to make the prompt and to refuse it.
`process` decodes an image that is still in the prompt after that.
"""

import hashlib
import threading
import time
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from skipstone.errors import RequestError
from skipstone.images.limits import DEFAULT_MAX_IMAGES, MAX_REQUEST_BYTES, ImageError, no_memory
from skipstone.images.processor import ImageProcessor
from skipstone.images.sources import ImageSource, read_source
from skipstone.load_options import LoadOptions
from skipstone.types import ImageTile

if TYPE_CHECKING:
    from PIL.Image import Image

CACHE_BYTES = 256 * 2**20
_TILE_OVERHEAD_BYTES = 1024  # Python's own objects, which count where tiles are tiny.
_DOWNLOADS_S = 30.0  # For all of a request's images together.


@dataclass(frozen=True, kw_only=True, eq=False)
class OpenedImage:
    """An image whose header is within the limits."""

    where: str
    low: bool
    file: "bytes | Image" = field(repr=False)
    text: str = field(repr=False)  # What takes its marker's place in the prompt.


class ImageReader:
    """Any thread may call it."""

    def __init__(
        self,
        processor: ImageProcessor,
        options: LoadOptions | None = None,
        cache_bytes: int = CACHE_BYTES,
    ) -> None:
        self.processor = processor
        self._options = options or LoadOptions()
        self.max_images = DEFAULT_MAX_IMAGES if (n := self._options.max_images) is None else n
        self._cache = _TileCache(cache_bytes)
        # Decoding the largest image takes most of a gigabyte, so only one is decoded at a time.
        self._decoding = threading.Lock()

    @property
    def cached_bytes(self) -> int:
        return self._cache.used_bytes

    def open(self, sources: Sequence[ImageSource]) -> list[OpenedImage]:
        from skipstone.images.decode import upright_size

        if len(sources) > self.max_images:
            raise ImageError(
                f"is image {self.max_images + 1} of {len(sources):,}, and a request may have "
                f"{self.max_images}. Send fewer, or raise --limit-mm-per-prompt "
                "(`limit_mm_per_prompt`)."
            ).named(sources[self.max_images].where)
        opened, total, deadline = [], 0, time.monotonic() + _DOWNLOADS_S
        for source in sources:
            try:
                file = read_source(source.value, self._options, deadline)
                text = self.processor.text(*upright_size(file), source.low)
            except ImageError as error:
                raise error.named(source.where) from None
            total += len(file) if isinstance(file, bytes) else 0
            if total > MAX_REQUEST_BYTES:
                raise RequestError(
                    f"With `{source.where}`, the request's images have over "
                    f"{MAX_REQUEST_BYTES >> 20} MiB. Send fewer, or scale them down.",
                    source.where,
                )
            opened.append(OpenedImage(where=source.where, low=source.low, file=file, text=text))
        return opened

    def process(self, image: OpenedImage, cache_salt: str | None = None) -> Sequence[ImageTile]:
        """Requests with different salts share nothing, since a hit shows in the time taken."""
        from skipstone.images.decode import decode

        file = image.file
        key = (
            (hashlib.sha256(file).digest(), image.low, cache_salt)
            if isinstance(file, bytes)
            else None
        )
        if tiles := self._cache.get(key):
            return tiles
        with self._decoding:
            if tiles := self._cache.get(key):  # Another request had the same image.
                return tiles
            try:
                tiles = self.processor.process(decode(file), image.low).tiles
            except ImageError as error:
                raise error.named(image.where) from None
            except MemoryError:
                raise no_memory() from None
            if key is not None:
                self._cache.add(key, tiles)
            return tiles


class _TileCache:
    """The tiles of the files that were used last. An agent sends every image again each turn."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes, self.used_bytes = max_bytes, 0
        self._tiles: OrderedDict[Hashable, Sequence[ImageTile]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Sequence[ImageTile]:
        with self._lock:
            if key in self._tiles:
                self._tiles.move_to_end(key)
            return self._tiles.get(key, ())

    def add(self, key: Hashable, tiles: Sequence[ImageTile]) -> None:
        with self._lock:
            self._tiles[key] = tiles
            self.used_bytes += _size(tiles)
            while self.used_bytes > self._max_bytes:
                self.used_bytes -= _size(self._tiles.popitem(last=False)[1])


def _size(tiles: Sequence[ImageTile]) -> int:
    return sum(len(tile.pixels) + _TILE_OVERHEAD_BYTES for tile in tiles)
