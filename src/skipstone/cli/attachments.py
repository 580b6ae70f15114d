"""The image files that a person at the terminal puts in a message."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from skipstone.errors import RequestError

if TYPE_CHECKING:
    from skipstone.loaded import LoadedModel


def read_images(paths: Sequence[Path]) -> list[bytes]:
    """Each is decoded once now, so that a bad one is named by its path and wastes no wait."""
    if not paths:
        return []
    from skipstone.images.decode import decode
    from skipstone.images.limits import ImageError
    from skipstone.images.sources import read_file

    files = []
    for path in paths:
        try:
            files.append(read_file(path))
            decode(files[-1])
        except ImageError as error:
            raise error.named(str(path)) from None
    return files


def require_images(model: "LoadedModel") -> None:
    """Refuse a model that reads only text, rather than give it a placeholder as a server does."""
    if model.chat.images is None:
        raise RequestError(model.no_images_reason)


def user_message(text: str, images: Sequence[bytes]) -> dict[str, Any]:
    return {"role": "user", "content": [*images, text] if images else text}
