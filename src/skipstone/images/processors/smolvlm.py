"""SmolVLM and Idefics3: an image is stretched over a grid of tiles, and then shown whole in one."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from skipstone.checkpoint.tower import TowerFiles
from skipstone.images.processor import ProcessedImage
from skipstone.images.processors.tiles import LANCZOS, make_tiles, read_filter, resize

if TYPE_CHECKING:
    from PIL.Image import Image

_AROUND, _WHOLE = "<fake_token_around_image>", "<global-img>"
_DEFAULT_TILE, _DEFAULT_EDGE, _MAX_EDGE = 364, 1456, 4096

Size = tuple[int, int]  # A width and a height.


class SmolVlmProcessor:
    marker = "<image>"

    def __init__(self, files: TowerFiles, max_tokens: int | None) -> None:
        settings, self._shape = files.preprocessor, files.tile_shape
        assert self._shape.size
        self.placeholder_id = files.config.count("image_token_id", 128_257)
        self._tile = tile = self._shape.size
        stated = settings.section("max_image_size")
        if stated.size("longest_edge", _DEFAULT_TILE) != tile:
            raise stated.error("longest_edge", f"must be the vision tower's image_size, {tile}")
        self._tile_tokens = math.prod(self._shape.grid(tile, tile))
        self._max_tokens = max_tokens or math.inf
        self._resample = read_filter(settings, LANCZOS)
        self._splits = settings.flag("do_image_splitting", True)
        self._resizes = settings.flag("do_resize", True)
        self._edge = settings.section("size").size("longest_edge", _DEFAULT_EDGE)

    def num_tokens(self, width: int, height: int, low: bool = False) -> int:
        return self._count(self._sizes(width, height, low)[-1])

    def text(self, width: int, height: int, low: bool = False) -> str:
        columns, rows = (side // self._tile for side in self._sizes(width, height, low)[-1])
        run, text = self.marker * self._tile_tokens, ""
        if columns * rows > 1:
            for row in range(1, rows + 1):
                labels = (f"<row_{row}_col_{column}>" for column in range(1, columns + 1))
                text += "".join(_AROUND + label + run for label in labels) + "\n"
            text += "\n"
        return text + _AROUND + _WHOLE + run + _AROUND

    def process(self, image: "Image", low: bool = False) -> ProcessedImage:
        stretched = image
        for size in self._sizes(*image.size, low):
            stretched = resize(stretched, size, self._resample)
        tiles = make_tiles(image, self._cut(stretched), self._shape)
        return ProcessedImage(text=self.text(*image.size, low), tiles=tiles)

    def _cut(self, image: "Image") -> Iterator["Image"]:
        tile = self._tile
        if image.size != (tile, tile):
            for top in range(0, image.height, tile):
                for left in range(0, image.width, tile):
                    yield image.crop((left, top, left + tile, top + tile))
        yield resize(image, (tile, tile), self._resample)

    def _sizes(self, width: int, height: int, low: bool) -> tuple[Size, Size]:
        """The image is resized twice: keeping its proportions, and then to whole tiles."""
        tile = self._tile
        first = (
            _with_edge(width, height, self._edge, even=True) if self._resizes else (width, height)
        )
        if max(first) > _MAX_EDGE:
            first = _with_edge(*first, _MAX_EDGE)
        if low or not self._splits:
            return first, (tile, tile)
        while True:
            edge = math.ceil(max(first) / tile) * tile
            across, down = (math.ceil(side / tile) * tile for side in _with_edge(*first, edge))
            if edge == tile or self._count((across, down)) <= self._max_tokens:
                return first, (across, down)
            first = _with_edge(width, height, edge - tile, even=True)

    def _count(self, size: Size) -> int:
        parts = math.prod(side // self._tile for side in size)
        return self._tile_tokens * (parts + (parts > 1))


def _with_edge(width: int, height: int, edge: int, even: bool = False) -> Size:
    """Scaled so that the longer side is `edge`. The roundings are transformers' own."""
    ratio = width / height
    short = int(edge / ratio if width >= height else edge * ratio)
    short = max(1, min(edge, short + (even and short % 2)))
    return (edge, short) if width >= height else (short, edge)
