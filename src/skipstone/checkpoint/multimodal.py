"""The text part of a checkpoint that also reads images."""

from collections.abc import Mapping
from typing import Any

# Wrappers whose text part computes alone what it does inside them, and its usual model_type.
_TEXT_TYPES = {
    "gemma3": "gemma3_text",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}
# transformers has saved the text part under each of these.
_PREFIXES = {"model.language_model.": "model.", "language_model.": ""}
_IMAGE_PARTS = ("vision_tower.", "multi_modal_projector.", "visual.")


def is_multimodal(config: Mapping[str, Any]) -> bool:
    kind = config.get("model_type")
    wrapper = isinstance(kind, str) and kind in _TEXT_TYPES
    return wrapper and isinstance(config.get("text_config"), dict)


def text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """The configuration of the text part, which for most models is the whole."""
    if not is_multimodal(config):
        return config
    text = {"model_type": _TEXT_TYPES[config["model_type"]], **config["text_config"]}
    if config.get("tie_word_embeddings") is False:
        text["tie_word_embeddings"] = False
    return text


def text_name(name: str) -> str:
    """What a tensor would be called in a checkpoint of the text part alone."""
    for prefix, plain in _PREFIXES.items():
        if name.startswith(prefix):
            return plain + name.removeprefix(prefix)
    return name


def reads_images(name: str) -> bool:
    return name.removeprefix("model.").startswith(_IMAGE_PARTS)
