"""The ways in which vendors' clients write an image as a part of a message."""

from collections.abc import Mapping
from typing import Any

from skipstone.errors import RequestError
from skipstone.images.sources import ImageSource, is_image_object

# OpenAI's, Anthropic's, the Vercel AI SDK's and vLLM's.
_IMAGE_TYPES = (
    *("image", "image_url", "input_image", "image_file", "computer_screenshot"),
    *("image-data", "image-url", "image_pil"),
)
_FILE_TYPES = ("file", "input_file", "file-data", "media", "resource")  # These may hold an image.
# A part with no type and one of these keys: vLLM's short forms, Bedrock's and Gemini's.
_UNTYPED_IMAGES = ("image_url", "image_pil", "image")
_UNTYPED_FILES = ("inline_data", "inlineData")
# The keys that hold the image, or an object that leads to it.
_KEYS = (
    *_UNTYPED_IMAGES, *_UNTYPED_FILES, "source", "file", "resource", "image_file",
    "url", "data", "base64", "bytes", "blob", "file_data", "path",
)  # fmt: skip
_MEDIA_TYPE_KEYS = ("media_type", "mediaType", "mime_type", "mimeType")


class MovedPart(dict[str, Any]):
    """A part that a protocol has moved, which remembers its place in the client's message."""

    def __init__(self, part: Mapping[str, Any], path: str, *, leads: bool = False) -> None:
        super().__init__(part)
        self.path = path  # Such as ".content[1].content[0]".
        self.leads = leads  # Whether the model should see it before the message's text.


def with_places(parts: list[Any], path: str) -> list[Any]:
    """A copy in which each image, also inside another part, remembers where it was."""
    placed = []
    for at, part in enumerate(parts):
        place = f"{path}[{at}]"
        if _levels(part, False):
            part = MovedPart(part, place)
        elif isinstance(part, dict) and isinstance(part.get("content"), list):
            part = part | {"content": with_places(part["content"], f"{place}.content")}
        placed.append(part)
    return placed


def listed_images(images: object, path: str) -> list[MovedPart]:
    """Ollama's `images`, which are beside a message's text. Ollama puts them before it."""
    items = images if isinstance(images, list | tuple) else [images] if images else []
    return [
        MovedPart({"type": "image", "data": image}, f"{path}[{at}]", leads=True)
        for at, image in enumerate(items)
    ]


def image_source(part: object, where: str, *, untyped: bool = False) -> ImageSource | None:
    """None if the part is not an image. An object with no type may be a tool's own data."""
    if is_image_object(part):
        return ImageSource(part, where)
    if (levels := _levels(part, untyped)) is None:
        return None
    value = _inner(levels[-1])
    if isinstance(part, MovedPart):
        where = where.partition(".")[0] + part.path
    if value is None and any(level.get("file_id") or level.get("fileId") for level in levels):
        raise RequestError(
            f"`{where}` names a stored file, and this server has none. Send the image itself, as "
            "base64.",
            where,
        )
    return ImageSource(value, where, low=any(level.get("detail") == "low" for level in levels))


def image_chars(part: object) -> int | None:
    """The length of the URL or base64 in a typed part. None if the part is not an image."""
    if (levels := _levels(part, False)) is None:
        return None
    return len(value) if isinstance(value := _inner(levels[-1]), str) else 0


def _levels(part: object, untyped: bool) -> list[Mapping[str, Any]] | None:
    """The objects from an image's part down to the one that holds the image."""
    if not isinstance(part, Mapping):
        return None
    kind = part.get("type")
    if kind is None and untyped and len(part.keys() - {"uuid", "detail"}) == 1:
        is_image = any(key in part for key in _UNTYPED_IMAGES)
        kind = "image" if is_image else any(key in part for key in _UNTYPED_FILES) and "file"
    if kind not in _IMAGE_TYPES and kind not in _FILE_TYPES:
        return None
    levels = [part]
    while len(levels) < 4 and isinstance(inner := _inner(levels[-1]), Mapping):
        levels.append(inner)
    labels = [level.get(key) for level in levels for key in _MEDIA_TYPE_KEYS]
    says_image = any(
        isinstance(label, str) and label.startswith(("image/", "data:image/"))
        for label in (*labels, _inner(levels[-1]))
    )
    return levels if kind in _IMAGE_TYPES or says_image else None


def _inner(level: Mapping[str, Any]) -> object:
    return next((level[key] for key in _KEYS if level.get(key) is not None), None)
