"""The language model inside a vision-language checkpoint."""

from collections.abc import Mapping
from typing import Any

# Multimodal model_types whose language model can run alone, and that model's default model_type.
_TEXT_TYPES = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "idefics3": "llama",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "smolvlm": "llama",
}
# transformers may leave out of a text_config whatever equals its class's default.
_LLAMA_DEFAULTS = {
    "hidden_size": 4096,
    "intermediate_size": 11_008,
    "max_position_embeddings": 2048,
    "num_attention_heads": 32,
    "num_hidden_layers": 32,
    "vocab_size": 32_000,
}
# transformers has saved the language model under each of these prefixes.
_PREFIXES = {
    "model.language_model.": "model.",
    "language_model.": "",
    "model.text_model.": "model.",
}
# Of the encoders of images and of audio.
_VISION_PREFIXES = (
    "audio_tower.",
    "connector.",
    "embed_audio.",
    "embed_vision.",
    "multi_modal_projector.",
    "vision_embedder.",
    "vision_model.",
    "vision_tower.",
    "visual.",
)


def is_multimodal(config: Mapping[str, Any]) -> bool:
    kind = config.get("model_type")
    wrapper = isinstance(kind, str) and kind in _TEXT_TYPES
    return wrapper and isinstance(config.get("text_config"), dict)


def text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """The configuration of the language model, which for a text-only model is all of `config`."""
    if not is_multimodal(config):
        return config
    text = {"model_type": _TEXT_TYPES[config["model_type"]], **config["text_config"]}
    if text["model_type"] == "llama":
        text = _LLAMA_DEFAULTS | text
    if config.get("tie_word_embeddings") is False:
        text["tie_word_embeddings"] = False
    return text


def text_name(name: str) -> str:
    """The name that a tensor would have in a text-only checkpoint."""
    for prefix, plain in _PREFIXES.items():
        if name.startswith(prefix):
            return plain + name.removeprefix(prefix)
    return name


def is_vision_tensor(name: str) -> bool:
    return name.removeprefix("model.").startswith(_VISION_PREFIXES)
