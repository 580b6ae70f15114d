"""Finds the vision tower in a model's folder, if it has one that Skipstone runs."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from skipstone.checkpoint.config import Config
from skipstone.checkpoint.files import CONFIG, read_json
from skipstone.checkpoint.merged import MergedSource, describe_base, merged_parts
from skipstone.checkpoint.multimodal import is_multimodal
from skipstone.checkpoint.reader import source_for
from skipstone.checkpoint.safetensors import SafetensorsSource
from skipstone.checkpoint.source import TensorSource
from skipstone.checkpoint.tower import Family, TowerFiles
from skipstone.errors import ModelError

PROCESSOR_CONFIG, PREPROCESSOR_CONFIG = "processor_config.json", "preprocessor_config.json"
PROCESSOR_FILES = (PROCESSOR_CONFIG, PREPROCESSOR_CONFIG)
_PULL = "If it is from the Hub, run `skipstone pull` with its name"
# By the model_type.
_FAMILIES: dict[str, Family] = {
    "gemma3": "gemma3",
    "idefics3": "smolvlm",
    "qwen3_5": "qwen3_5",
    "qwen3_5_moe": "qwen3_5",
    "smolvlm": "smolvlm",
}
# A checkpoint that lacks this tensor was saved without its tower.
_FIRST_TENSORS: dict[Family, str] = {
    "gemma3": "vision_tower.embeddings.patch_embedding.weight",
    "qwen3_5": "visual.patch_embed.proj.weight",
    "smolvlm": "vision_model.embeddings.patch_embedding.weight",
}


class IncompleteTowerError(ModelError):
    """The model has a tower, but not all that running it needs."""


def tower_family(config: dict[str, Any]) -> Family | None:
    """Set if the config describes a tower that Skipstone runs."""
    has_both = is_multimodal(config) and isinstance(config.get("vision_config"), dict)
    return _FAMILIES.get(config["model_type"]) if has_both else None


def processor_files(config: dict[str, Any], present: Collection[str]) -> list[str]:
    """Those of a model's files that are downloaded or copied with its tower."""
    return [name for name in PROCESSOR_FILES if name in present and tower_family(config)]


def open_tower(folder: Path) -> TowerFiles | None:
    """None unless the folder has all that images need. It reads no weights."""
    try:
        return find_tower(folder)
    except IncompleteTowerError:
        return None


def find_tower(folder: Path) -> TowerFiles | None:
    """As `open_tower`, but None only for a model that has no tower to run."""
    base, adapter = merged_parts(folder) or (folder, None)
    config = read_json(base / CONFIG) if (base / CONFIG).is_file() else {}
    family, source = tower_family(config), source_for(base)
    if not family or not issubclass(source, SafetensorsSource):
        return None
    try:
        source.find_files(base, with_vision=True)
    except ModelError as error:
        raise IncompleteTowerError(f"Its vision tower's files are missing. {_PULL}.") from error
    tensors: TensorSource = source(base, config, with_vision=True)
    if not tensors.has(_FIRST_TENSORS[family]):
        return None
    if adapter:
        try:
            described = describe_base(str(base), config, tensors)
            merged = MergedSource(folder, adapter, described, tensors, tower=True)
        except ModelError as error:
            raise IncompleteTowerError(str(error)) from error
        tensors = merged if merged.adapter.adapts_tower else tensors
    for place in (adapter.config.parent, base) if adapter else (base,):
        if (preprocessor := _read_preprocessor(place)) is not None:
            return TowerFiles(family, Config(config), preprocessor, place, tensors)
    raise IncompleteTowerError(
        f"It has no {PREPROCESSOR_CONFIG}. {_PULL}, or copy that from its base model."
    )


def _read_preprocessor(folder: Path) -> Config | None:
    """transformers 5 saves the settings inside the processor's, and reads those first."""
    if (file := folder / PROCESSOR_CONFIG).is_file():
        settings = Config(read_json(file), file=file.name)
        if "image_processor" in settings:
            return settings.section("image_processor")
    file = folder / PREPROCESSOR_CONFIG
    return Config(read_json(file), file=file.name) if file.is_file() else None
