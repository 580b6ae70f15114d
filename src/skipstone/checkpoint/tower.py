"""The parts of a checkpoint that images need: its vision tower, and its processor's settings."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeAlias

from skipstone.checkpoint.config import Config
from skipstone.checkpoint.source import TensorSource
from skipstone.graph.values import Tensor

Family: TypeAlias = Literal["smolvlm", "gemma3", "qwen3_5"]

# What transformers assumes for a key that vision_config leaves out.
_SIGLIP = {"intermediate_size": 3072, "num_hidden_layers": 12, "image_size": 224}
_VISION_DEFAULTS: dict[Family, dict[str, int]] = {
    "gemma3": _SIGLIP | {"hidden_size": 768, "num_attention_heads": 12, "patch_size": 16},
    "smolvlm": _SIGLIP | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32},
    "qwen3_5": {
        "depth": 27,
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_heads": 16,
        "num_position_embeddings": 2304,
        "patch_size": 16,
        "spatial_merge_size": 2,
        "temporal_patch_size": 2,
    },
}
_MAX_PATCH, _MAX_MERGE, _MAX_TILE = 256, 64, 4096  # Far above any published model's.


@dataclass(frozen=True)
class TileShape:
    """A tile is cut into square patches, and each square of patches becomes one token."""

    patch: int  # The pixels on a patch's side.
    merge: int  # The patches on a token's side.
    size: int | None  # The pixels on a tile's side, or None if a tile may have any shape.

    @property
    def token_side(self) -> int:
        return self.patch * self.merge

    def grid(self, width: int, height: int) -> tuple[int, int]:
        return height // self.token_side, width // self.token_side


@dataclass(frozen=True)
class TowerFiles:
    family: Family
    config: Config  # All of config.json.
    preprocessor: Config
    processor_folder: Path  # Where that was read: an adapter may have its own.
    tensors: TensorSource

    def require_all(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            self.tensors.encoding(tensor)

    @property
    def vision(self) -> Config:
        return self.config.section("vision_config").with_defaults(**_VISION_DEFAULTS[self.family])

    @property
    def tile_shape(self) -> TileShape:
        vision, config = self.vision, self.config
        patch = vision.size("patch_size", maximum=_MAX_PATCH)
        if self.family == "qwen3_5":
            return TileShape(patch, vision.size("spatial_merge_size", maximum=_MAX_MERGE), None)
        size = vision.size("image_size", maximum=_MAX_TILE)
        if not (patches := size // patch):
            raise vision.error("image_size", f"must be at least the patch_size, {patch}")
        merges = [merge for merge in range(1, patches + 1) if patches % merge == 0]
        if self.family == "smolvlm":
            key, default, allowed = "scale_factor", 2, {merge: merge for merge in merges}
        else:
            key, default = "mm_tokens_per_image", 256
            allowed = {(patches // merge) ** 2: merge for merge in merges}
        if (value := config.size(key, default)) not in allowed:
            raise config.error(key, f"must be one of {sorted(allowed)}, to fit the tower's patches")
        return TileShape(patch, allowed[value], size)
