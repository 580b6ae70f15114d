"""Measures the images in a body. Their base64 is never tokenized, so it has a limit of its own."""

from collections.abc import Iterator

from skipstone.chat.images.parts import image_chars
from skipstone.chat.parts import RESULT_TYPES, first_of

# The fields of any protocol's body that may hold an image.
IMAGE_FIELDS = ("messages", "input", "system", "images")


def image_sizes(field: str, value: object) -> Iterator[int]:
    """The characters of each image's URL or base64 in one of `IMAGE_FIELDS`."""
    if field == "images":
        yield from (len(image) for image in _listed(value) if isinstance(image, str))
    elif field == "system":
        yield from _in_parts(value)
    else:
        for message in _listed(value):
            if isinstance(message, dict):
                yield from image_sizes("images", message.get("images"))
                yield from _in_parts(message.get("content"))
                if message.get("type") in ("function_call_output", "custom_tool_call_output"):
                    yield from _in_parts(message.get("output"))


def _in_parts(content: object) -> Iterator[int]:
    for part in _listed(content):
        if (chars := image_chars(part)) is not None:
            yield chars
        elif isinstance(part, dict) and part.get("type") in RESULT_TYPES:
            yield from _in_parts(first_of(part, "content", "output", "result"))


def _listed(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]
