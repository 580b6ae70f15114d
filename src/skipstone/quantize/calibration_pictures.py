"""Synthetic pictures to calibrate a vision tower on: photographs, pages and screenshots in outline.

They are made of hashes by integer arithmetic, so every machine packs a tower to the same bytes.
"""

import hashlib
import math
from itertools import count

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.int64]  # [height, width, 3]

_PANELS = 6
_GLYPH = (7, 5)  # The dots down and across a character, which has a blank margin around it.


class _Random:
    def __init__(self, seed: int) -> None:
        self._keys = (f"{seed} {draw}".encode() for draw in count())

    def below(self, limit: int, *shape: int) -> NDArray[np.int64]:
        stream = hashlib.shake_256(next(self._keys)).digest(4 * math.prod(shape))
        return np.frombuffer(stream, "<u4").astype(np.int64).reshape(shape) % limit

    def span(self, length: int) -> slice:
        start, end = sorted(self.below(length, 2).tolist())
        return slice(start, end + 1)


def calibration_picture(width: int, height: int, seed: int) -> NDArray[np.uint8]:
    """[height, width, 3]. Even seeds are mostly like photographs, and odd ones like screenshots."""
    random = _Random(seed)
    kinds = (_text, _flat, _text, _photo) if seed % 2 else (_photo, _photo, _flat, _photo)
    picture = kinds[0](random, height, width)
    for index in range(1, _PANELS + 1):  # Each hides a part of the others, with sharp edges.
        panel = picture[random.span(height), random.span(width)]
        panel[:] = kinds[index % len(kinds)](random, *panel.shape[:2])
    return picture.clip(0, 255).astype(np.uint8)


def _flat(random: _Random, height: int, width: int) -> Pixels:
    return np.tile(random.below(256, 3), (height, width, 1))


def _photo(random: _Random, height: int, width: int) -> Pixels:
    """Noise with about as much contrast in each octave, as in nature, and less in hue."""
    picture = 64 + _flat(random, height, width) // 2
    for octave in range(8):
        step, contrast = 2**octave, 6 + 7 * octave
        shape = (height // step + 2, width // step + 2)
        grey, hue = (random.below(2 * contrast + 1, *shape, n) - contrast for n in (1, 3))
        picture += _enlarge(_enlarge(grey + hue // 3, step, height), step, width)
    return picture


def _enlarge(grid: Pixels, step: int, length: int) -> Pixels:
    """Interpolates the first axis to `length`, and swaps it with the second."""
    cell, offset = np.divmod(np.arange(length), step)
    weight = offset[:, None, None]
    rows: Pixels = (grid[cell] * (step - weight) + grid[cell + 1] * weight) // step
    return rows.swapaxes(0, 1)


def _text(random: _Random, height: int, width: int) -> Pixels:
    """Lines of characters made of strokes, with soft edges. Most are dark on light."""
    dot, theme = (int(value) for value in random.below(4, 2) + 1)
    cell = (_GLYPH[0] + 4, _GLYPH[1] + 1)
    lines, columns = height // (cell[0] * dot) + 2, width // (cell[1] * dot) + 2
    glyphs = np.zeros((lines, columns, *cell), np.int64)
    across, down = (random.below(5, lines, columns, 3) // 3 for _ in range(2))
    glyphs[:, :, : _GLYPH[0] : 3, : _GLYPH[1]] |= across[..., None]
    glyphs[:, :, : _GLYPH[0], : _GLYPH[1] : 2] |= down[..., None, :]
    glyphs *= (random.below(6, lines, columns) > 0)[..., None, None]  # Spaces.
    ink = glyphs.swapaxes(1, 2).reshape(lines * cell[0], -1).repeat(dot, 0).repeat(dot, 1)
    soft = (2 * ink[:-1, :-1] + ink[1:, :-1] + ink[:-1, 1:])[:height, :width, None]
    dark, light = random.below(48, 3), 255 - random.below(16, 3)
    paper, pen = (dark, light) if theme == 1 else (light, dark)
    picture: Pixels = paper + (pen - paper) * soft // 4
    return picture
