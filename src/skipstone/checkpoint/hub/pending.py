"""What is known of a model before its weights are downloaded."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from skipstone.checkpoint.files import names_in
from skipstone.checkpoint.peft.files import ADAPTER_WEIGHTS
from skipstone.checkpoint.pytorch.source import PickleSource
from skipstone.checkpoint.quantized import QUANTIZED_WEIGHTS
from skipstone.checkpoint.reader import Checkpoint
from skipstone.checkpoint.safetensors import INDEX, WEIGHTS

# The first of these that a repository has is used.
WEIGHT_FILES = (QUANTIZED_WEIGHTS, WEIGHTS, INDEX, *PickleSource.MARKERS, *ADAPTER_WEIGHTS)


@dataclass(frozen=True, kw_only=True)
class PendingModel:
    name: str
    file_bytes: int  # Of all the files that it needs.
    download_bytes: int  # Of those that the cache lacks.
    # Its tensors have names, shapes and types, but no values. None for an adapter.
    checkpoint: Checkpoint | None = None
    packed_bytes: int | None = None  # Set where the format says, and the checkpoint cannot.
    base: str | None = None  # The model that an adapter was trained on.


def weight_file(present: Collection[str]) -> str | None:
    """The file that holds a model's weights, or lists its shards."""
    return next((name for name in WEIGHT_FILES if name in present), None)


def is_adapter(path: Path) -> bool:
    return weight_file(names_in(path)) in ADAPTER_WEIGHTS
