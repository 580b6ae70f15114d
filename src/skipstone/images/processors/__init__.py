"""Each family's image processor. They give the same pixels and text as transformers' own."""

from collections.abc import Callable
from pathlib import Path

from skipstone.checkpoint.tower import Family, TowerFiles
from skipstone.checkpoint.tower_reader import open_tower
from skipstone.images.processor import ImageProcessor
from skipstone.images.processors.gemma3 import Gemma3Processor
from skipstone.images.processors.qwen3_5 import QwenProcessor
from skipstone.images.processors.smolvlm import SmolVlmProcessor

_PROCESSORS: dict[Family, Callable[[TowerFiles, int | None], ImageProcessor]] = {
    "gemma3": Gemma3Processor,
    "qwen3_5": QwenProcessor,
    "smolvlm": SmolVlmProcessor,
}


def load_processor(folder: Path, max_image_tokens: int | None = None) -> ImageProcessor | None:
    """None if the model has no vision tower that Skipstone runs.

    An image is scaled down until it fits `max_image_tokens`, but never to less than one tile.
    """
    files = open_tower(folder)
    return _PROCESSORS[files.family](files, max_image_tokens) if files else None
