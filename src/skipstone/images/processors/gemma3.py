"""Gemma 3: an image is squeezed into one square. With pan and scan, crops of it follow."""

import math
from itertools import chain
from typing import TYPE_CHECKING

from skipstone.checkpoint.tower import TowerFiles
from skipstone.images.processor import ProcessedImage
from skipstone.images.processors.tiles import BILINEAR, make_tiles, read_filter, resize

if TYPE_CHECKING:
    from PIL.Image import Image

_PLACEHOLDER, _END = "<image_soft_token>", "<end_of_image>"
_MAX_CROPS = 64


class Gemma3Processor:
    marker = "<start_of_image>"

    def __init__(self, files: TowerFiles, max_tokens: int | None) -> None:
        settings, config, self._shape = files.preprocessor, files.config, files.tile_shape
        assert self._shape.size
        key = "image_token_id" if "image_token_id" in config else "image_token_index"
        self.placeholder_id = config.count(key, 262_144)
        self._tile = tile = self._shape.size
        for side in ("width", "height"):
            if (stated := settings.section("size")).size(side, tile) != tile:
                raise stated.error(side, f"must be the vision tower's image_size, {tile}")
        self._tile_tokens = math.prod(self._shape.grid(tile, tile))
        self._resample = read_filter(settings, BILINEAR)
        self._min_crop = settings.size("pan_and_scan_min_crop_size", 256)
        self._min_ratio = settings.number("pan_and_scan_min_ratio_to_activate", 1.2)
        self._max_crops = 0
        if settings.flag("do_pan_and_scan", False):
            self._max_crops = settings.size("pan_and_scan_max_num_crops", 4, _MAX_CROPS)
            if max_tokens and (room := max_tokens // self._tile_tokens - 1) < self._max_crops:
                self._max_crops = room if room > 1 else 0  # One crop would be the whole again.

    def num_tokens(self, width: int, height: int, low: bool = False) -> int:
        return self._tile_tokens * (1 + len(self._crops(width, height, low)))

    def text(self, width: int, height: int, low: bool = False) -> str:
        each = f"\n\n{self.marker}{_PLACEHOLDER * self._tile_tokens}{_END}\n\n"
        if not (crops := self._crops(width, height, low)):
            return each
        return (  # The words that the model was trained with.
            f"Here is the original image {each} and here are some crops to help you see better "
            + " ".join([each] * len(crops))
        )

    def process(self, image: "Image", low: bool = False) -> ProcessedImage:
        parts = chain([image], map(image.crop, self._crops(*image.size, low)))
        squares = (resize(part, (self._tile, self._tile), self._resample) for part in parts)
        tiles = make_tiles(image, squares, self._shape)
        return ProcessedImage(text=self.text(*image.size, low), tiles=tiles)

    def _crops(self, width: int, height: int, low: bool) -> list[tuple[int, int, int, int]]:
        """Boxes that cut the longer side into pieces that are nearly square."""
        short, long = sorted((width, height))
        if low or not self._max_crops or long / short < self._min_ratio:
            return []
        count = min(math.floor(long / short + 0.5), long // self._min_crop)
        step = math.ceil(long / min(max(count, 2), self._max_crops))
        if min(step, short) < self._min_crop:
            return []
        spans = ((start, min(start + step, long)) for start in range(0, long, step))
        return [(a, 0, b, height) if width >= height else (0, a, width, b) for a, b in spans]
