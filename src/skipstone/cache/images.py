"""Where a sequence's images are, and how the prefix cache tells them apart.

Every image has the same placeholder tokens. So the cache sees an image's key in the place of its
first token. The text before it is then shared with any prompt, and all that follows is shared only
by prompts with the same image.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

from skipstone.types import ImageTile

MIN_IMAGE_KEY = 2**32  # Above every token id.

_start, _stop = attrgetter("start"), attrgetter("stop")


class ImageRun(NamedTuple):
    """The positions of one tile's placeholder tokens. A sequence's runs are in ascending order."""

    start: int
    stop: int
    key: int  # `MIN_IMAGE_KEY` plus a SHA-256 of all that decides the tile's rows.
    tile: ImageTile
    # Its tokens attend to each other in both directions, so no span may stop inside it. One may
    # start inside it, since the positions that are stored were computed with the whole run.
    bidirectional: bool


def overlapping(images: Sequence[ImageRun], start: int, stop: int) -> Sequence[ImageRun]:
    """The runs that end after `start` and begin before `stop`."""
    return images[bisect_right(images, start, key=_stop) : bisect_left(images, stop, key=_start)]


def keyed_tokens(
    tokens: Sequence[int], images: Sequence[ImageRun], start: int, stop: int
) -> tuple[int, ...]:
    """`tokens[start:stop]` as the prefix cache sees them."""
    if not images:
        return tuple(tokens[start:stop])
    keyed = list(tokens[start:stop])
    for run in overlapping(images, start, start + len(keyed)):
        if run.start >= start:
            keyed[run.start - start] = run.key
    return tuple(keyed)


def stop_at_or_after(images: Sequence[ImageRun], position: int) -> int:
    """The first position from this one on at which a span may stop."""
    inside = overlapping(images, position, position)
    return inside[0].stop if inside and inside[0].bidirectional else position


def stop_at_or_before(images: Sequence[ImageRun], start: int, position: int) -> int:
    """The last position up to this one at which a span from `start` may stop."""
    inside = overlapping(images, position, position)
    if not (inside and inside[0].bidirectional):
        return position
    if inside[0].start <= start:
        raise ValueError(f"an image's run of {inside[0].tile.num_tokens} tokens fits in no pass")
    return inside[0].start
