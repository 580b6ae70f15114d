"""Qwen3.5: an image keeps its proportions, and is one tile with as many tokens as its size asks."""

import math
from typing import TYPE_CHECKING

from skipstone.checkpoint.tower import TowerFiles
from skipstone.images.processor import ProcessedImage
from skipstone.images.processors.tiles import BICUBIC, make_tiles, read_filter, resize

if TYPE_CHECKING:
    from PIL.Image import Image

# The published configs allow 16,384, and the tower's attention grows with the square of that.
DEFAULT_MAX_TOKENS, LOW_DETAIL_TOKENS = 1024, 256
_DEFAULT_MIN_PIXELS, _DEFAULT_MAX_PIXELS = 3136, 1_003_520


class QwenProcessor:
    marker = "<|image_pad|>"

    def __init__(self, files: TowerFiles, max_tokens: int | None) -> None:
        settings, self._shape = files.preprocessor, files.tile_shape
        self.placeholder_id = files.config.count("image_token_id", 248_056)
        self._max_tokens = max_tokens or DEFAULT_MAX_TOKENS
        self._resample = read_filter(settings, BICUBIC)
        size = settings.section("size")  # Despite their names, these count pixels.
        least = size.size("shortest_edge", _DEFAULT_MIN_PIXELS)
        most = size.size("longest_edge", _DEFAULT_MAX_PIXELS)
        self._min_pixels = settings.size("min_pixels", least)
        self._max_pixels = settings.size("max_pixels", most)

    def num_tokens(self, width: int, height: int, low: bool = False) -> int:
        return math.prod(self._tokens(width, height, low))

    def text(self, width: int, height: int, low: bool = False) -> str:
        return self.marker * self.num_tokens(width, height, low)

    def process(self, image: "Image", low: bool = False) -> ProcessedImage:
        (columns, rows), side = self._tokens(*image.size, low), self._shape.token_side
        resized = resize(image, (columns * side, rows * side), self._resample)
        tiles = make_tiles(image, [resized], self._shape)
        return ProcessedImage(text=self.text(*image.size, low), tiles=tiles)

    def _tokens(self, width: int, height: int, low: bool) -> tuple[int, int]:
        """The tokens across and down."""
        limit = min(self._max_tokens, LOW_DETAIL_TOKENS) if low else self._max_tokens
        short, long = self._fit(width, height, self._max_pixels)
        if short * long > limit:
            most = min(self._max_pixels, limit * self._shape.token_side**2)
            short, long = self._fit(width, height, most)
            long = min(long, limit // short)  # A thin image's short side has been rounded up.
        return (long, short) if width >= height else (short, long)

    def _fit(self, width: int, height: int, most: int) -> tuple[int, int]:
        """The tokens on the short side and the long, rounded as by transformers' `smart_resize`."""
        side, least = self._shape.token_side, min(self._min_pixels, most)
        lengths = sorted((width, height))
        short, long = (round(length / side) for length in lengths)
        if short * long * side * side > most:
            shrink = math.sqrt(width * height / most)
            short, long = (max(1, math.floor(length / shrink / side)) for length in lengths)
        elif short * long * side * side < least:
            grow = math.sqrt(least / (width * height))
            short, long = (math.ceil(length * grow / side) for length in lengths)
        return short, long
