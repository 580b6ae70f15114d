"""What a model does to an image before its vision tower sees it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from skipstone.types import ImageTile

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(frozen=True, kw_only=True)
class ProcessedImage:
    text: str  # Takes the marker's place. It has a run of placeholders for each tile, in order.
    tiles: tuple[ImageTile, ...]


class ImageProcessor(Protocol):
    """Any thread may call it."""

    @property
    def marker(self) -> str:
        """What the chat template writes for a part of the type "image"."""

    @property
    def placeholder_id(self) -> int:
        """The token whose rows the tower's output replaces."""

    def num_tokens(self, width: int, height: int, low: bool = False) -> int:
        """The placeholders of an upright image of that size, so known before it is decoded."""

    def text(self, width: int, height: int, low: bool = False) -> str:
        """The text that `process` will give for it."""

    def process(self, image: "Image", low: bool = False) -> ProcessedImage:
        """`image` is upright and RGB. `low` asks for little detail, at little cost."""
