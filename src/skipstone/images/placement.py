"""Where images are among a prompt's tokens. All of it is known before any of them is decoded."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from skipstone.errors import RequestError
from skipstone.images.reader import OpenedImage


class PlacedImage(NamedTuple):
    image: OpenedImage
    start: int  # With `stop`: all its tokens, the placeholders and those that frame them.
    stop: int
    tile_offsets: tuple[int, ...]  # From `start` to each tile's run of placeholders.


def with_image_texts(pieces: Sequence[str], images: Sequence[OpenedImage]) -> str:
    """A prompt that was split at its markers, with each image's text in a marker's place."""
    pairs = zip(images, pieces[1:], strict=True)
    return pieces[0] + "".join(image.text + piece for image, piece in pairs)


def place_images(
    prompt: Sequence[int], images: Sequence[tuple[OpenedImage, Sequence[int]]], placeholder_id: int
) -> list[PlacedImage]:
    """`images` are in the prompt's order, each with the tokens that it has by itself."""
    positions = [at for at, token in enumerate(prompt) if token == placeholder_id]
    if len(positions) != sum(tokens.count(placeholder_id) for _, tokens in images):
        raise RequestError(
            "The prompt has image placeholder tokens of its own. Write only one marker for each "
            "image.",
            "prompt",
        )
    placed, used = [], 0
    for image, tokens in images:
        own = [at for at, token in enumerate(tokens) if token == placeholder_id]
        found = positions[used : used + len(own)]
        used += len(own)
        start = max(0, found[0] - own[0])
        stop = min(len(prompt), found[-1] + len(tokens) - own[-1])
        runs = groupby(range(len(own)), key=lambda index: own[index] - index)
        offsets = tuple(found[next(run)] - start for _, run in runs)
        placed.append(PlacedImage(image, start, stop, offsets))
    return placed


def cut_between_images(
    images: Sequence[PlacedImage], start: int, stop: int
) -> tuple[slice, list[PlacedImage]]:
    """The part of a prompt from `start` to `stop`, less any image that either would cut."""
    for image in images:
        start = image.stop if image.start < start < image.stop else start
    for image in reversed(images):
        stop = image.start if image.start < stop < image.stop else stop
    kept = (image for image in images if start <= image.start and image.stop <= stop)
    moved = [image._replace(start=image.start - start, stop=image.stop - start) for image in kept]
    return slice(start, stop), moved
