"""Resizing an image, and making tiles of the results."""

import hashlib
from collections.abc import Iterable
from typing import TYPE_CHECKING

from skipstone.checkpoint.config import Config
from skipstone.checkpoint.tower import TileShape
from skipstone.types import ImageTile

if TYPE_CHECKING:
    from PIL.Image import Image

# Pillow's numbers for its filters, as a preprocessor's config gives them.
LANCZOS, BILINEAR, BICUBIC = 1, 2, 3
_LAST_FILTER = 5
_SLIVER_RATIO, _SLIVER_LENGTH = 200, 8192
_HASHED_PIXELS = 2**20  # At a time, so that a large image is not copied whole.


def read_filter(settings: Config, default: int) -> int:
    if (resample := settings.count("resample", default)) > _LAST_FILTER:
        raise settings.error("resample", f"must be one of Pillow's filters, 0 to {_LAST_FILTER}")
    return resample


def resize(image: "Image", size: tuple[int, int], resample: int) -> "Image":
    # Pillow's memory grows with the longest side times the new size, which for a sliver millions
    # of pixels long is gigabytes. So a sliver is first shortened by averaging.
    if max(image.size) > _SLIVER_RATIO * min(image.size):
        across, down = (-(-side // _SLIVER_LENGTH) for side in image.size)
        image = image.reduce((across, down))
    return image.resize(size, resample)


def make_tiles(whole: "Image", parts: Iterable["Image"], shape: TileShape) -> tuple[ImageTile, ...]:
    """A digest covers the whole image, so that two images never share a tile or a prefix."""
    of_whole = hashlib.sha256(repr(whole.size).encode())
    rows = max(1, _HASHED_PIXELS // whole.width)
    for top in range(0, whole.height, rows):
        of_whole.update(whole.crop((0, top, whole.width, min(top + rows, whole.height))).tobytes())
    tiles = []
    for index, part in enumerate(parts):
        (width, height), pixels, digest = part.size, part.tobytes(), of_whole.copy()
        # The tile's own pixels too: they depend on the detail asked for, and on the limits.
        digest.update(repr((index, width, height)).encode() + pixels)
        grid = shape.grid(width, height)
        tiles.append(
            ImageTile(digest=digest.digest(), width=width, height=height, pixels=pixels, grid=grid)
        )
    return tuple(tiles)
