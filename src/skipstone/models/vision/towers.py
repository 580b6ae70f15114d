"""The table of vision towers: which function builds the graph of each family."""

from collections.abc import Callable

from skipstone.checkpoint.tower import Family, TowerFiles
from skipstone.models.vision.blocks import Tower
from skipstone.models.vision.qwen3_5 import qwen3_5
from skipstone.models.vision.siglip import gemma3, smolvlm

_TOWERS: dict[Family, Callable[[TowerFiles, int], Tower]] = {
    "gemma3": gemma3,
    "qwen3_5": qwen3_5,
    "smolvlm": smolvlm,
}


def build_tower(files: TowerFiles) -> Tower:
    width = files.tensors.shape("model.embed_tokens.weight")[-1]
    return _TOWERS[files.family](files, width)
