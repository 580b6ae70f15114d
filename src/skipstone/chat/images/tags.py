"""Stands for each image of a conversation by a tag in its message's text.

So an image keeps its place however history repair merges or moves the turns.
"""

import secrets
from collections.abc import Iterable
from typing import Any

from skipstone.images.sources import ImageSource

_INDEX_DIGITS = 9
_OMITTED = "[image omitted]"


class ImageTags:
    """The tags of one request's images. They are random, so no client's text can spell one."""

    def __init__(self) -> None:
        self.sources: list[ImageSource] = []
        self.omitted: set[int] = set()  # Of `sources`: those that the model will not see.
        # Digits pass unchanged through a template's filters, and spell no control token.
        self._secret = f"{secrets.randbits(128):039d}"

    def add(self, source: ImageSource) -> str:
        self.sources.append(source)
        return self._tag(len(self.sources) - 1)

    def join(self, texts: Iterable[str]) -> str:
        """Texts are parted by a newline, but an image is not, as a template would add none."""
        pieces: list[str] = []
        for text in texts:
            touches_image = text.startswith(self._secret) or (pieces and self._ends(pieces[-1]))
            pieces += ["\n", text] if pieces and not touches_image else [text]
        return "".join(pieces)

    def indices(self, text: str) -> list[int]:
        """Of the images that `text` has, in its order."""
        return [int(after[:_INDEX_DIGITS]) for after in text.split(self._secret)[1:]]

    def replace(self, text: str, spelling: str) -> str:
        return spelling.join(self._texts(text))

    def with_placeholders(self, text: str) -> str:
        """In the place of the tags of `omitted`."""
        first, *rest = self._texts(text)
        marks = (_OMITTED if at in self.omitted else self._tag(at) for at in self.indices(text))
        return first + "".join(mark + after for mark, after in zip(marks, rest, strict=True))

    def as_parts(self, text: str) -> list[dict[str, Any]]:
        """In the form that transformers gives to a template."""
        parts: list[dict[str, Any]] = []
        for at, piece in enumerate(self._texts(text)):
            parts += [{"type": "image"}] if at else []
            parts += [{"type": "text", "text": piece}] if piece else []
        return parts

    def _tag(self, index: int) -> str:
        return f"{self._secret}{index:0{_INDEX_DIGITS}d}"

    def _texts(self, text: str) -> list[str]:
        first, *rest = text.split(self._secret)
        return [first, *(after[_INDEX_DIGITS:] for after in rest)]

    def _ends(self, text: str) -> bool:
        return text[-len(self._secret) - _INDEX_DIGITS :].startswith(self._secret)
