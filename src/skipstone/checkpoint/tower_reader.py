"""Finds the vision tower in a model's folder, if it has one that Skipstone runs."""

from pathlib import Path
from typing import Any

from skipstone.checkpoint.config import Config
from skipstone.checkpoint.files import CONFIG, read_json
from skipstone.checkpoint.merged import merged_parts
from skipstone.checkpoint.multimodal import is_multimodal
from skipstone.checkpoint.reader import source_for
from skipstone.checkpoint.safetensors import SafetensorsSource
from skipstone.checkpoint.tower import Family, TowerFiles
from skipstone.errors import ModelError

PROCESSOR_CONFIG, PREPROCESSOR_CONFIG = "processor_config.json", "preprocessor_config.json"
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


def tower_family(config: dict[str, Any]) -> Family | None:
    """Set if the config describes a tower that Skipstone runs."""
    has_both = is_multimodal(config) and isinstance(config.get("vision_config"), dict)
    return _FAMILIES.get(config["model_type"]) if has_both else None


def open_tower(folder: Path) -> TowerFiles | None:
    """None unless the folder has all that images need. It reads no weights."""
    folder = parts[0] if (parts := merged_parts(folder)) else folder
    config = read_json(folder / CONFIG)
    family, source = tower_family(config), source_for(folder)
    if not family or not issubclass(source, SafetensorsSource):
        return None
    if (preprocessor := _read_preprocessor(folder)) is None:
        return None
    try:
        source.find_files(folder, with_vision=True)
    except ModelError:  # It was downloaded for text, without the tower's own shards.
        return None
    tensors = source(folder, config, with_vision=True)
    if not tensors.has(_FIRST_TENSORS[family]):
        return None
    return TowerFiles(family, Config(config), preprocessor, tensors)


def _read_preprocessor(folder: Path) -> Config | None:
    """transformers 5 saves the settings inside the processor's, and reads those first."""
    if (file := folder / PROCESSOR_CONFIG).is_file():
        settings = Config(read_json(file), file=file.name)
        if "image_processor" in settings:
            return settings.section("image_processor")
    file = folder / PREPROCESSOR_CONFIG
    return Config(read_json(file), file=file.name) if file.is_file() else None
