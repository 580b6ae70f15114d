"""Each family's image processor. They give the same pixels and text as transformers' own."""

from collections.abc import Callable
from pathlib import Path

from skipstone.checkpoint.tower import Family, TowerFiles
from skipstone.checkpoint.tower_reader import open_tower
from skipstone.errors import ModelError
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


def check_tokens(processor: ImageProcessor, encode: Callable[[str], list[int]]) -> None:
    """Raises unless an image's text gives as many placeholders as the tower gives rows."""
    ids = encode(processor.text(1, 1, low=True))
    if ids.count(processor.placeholder_id) != processor.num_tokens(1, 1, low=True):
        raise ModelError(
            f"Its config.json says that the token {processor.placeholder_id} stands for an image, "
            "but its tokenizer disagrees. Use the config and the tokenizer of one model."
        )
