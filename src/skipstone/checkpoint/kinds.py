"""Models that were made for a task other than generating text, and what to tell their users."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from skipstone.errors import ModelError

SENTENCE_MODULES = "modules.json"  # sentence-transformers' list of a model's stages.

# By the end of the name of a class in config.json's `architectures`. A decoder may have one of the
# first kind and still run, so only its tensors can decide.
_TEXT_HEADS = {
    "ForSequenceClassification": "a classifier, a reranker or a reward model",
    "ForTokenClassification": "a token classifier",
    "ForMultipleChoice": "a classifier",
    "ForQuestionAnswering": "a model that marks answers in a text",
    "RewardModel": "a reward model",
    "ForMaskedLM": "an encoder that fills in masked words",
}
_OTHER_HEADS = {
    "ForImageClassification": "an image classifier",
    "ForObjectDetection": "an object detector",
    "ForSemanticSegmentation": "an image segmenter",
    "ForAudioClassification": "an audio classifier",
    "ForCTC": "a speech recognizer",
}
_MODEL_TYPES = {
    r".*bert.*|electra|mpnet|longformer|big_bird": "an encoder",
    r"whisper|wav2vec2.*": "a speech model",
    r"(clip|siglip|dinov|vit|swin|resnet|convnext).*": "an image model",
}
_GENERATIVE = re.compile("CausalLM|LMHead")
_OWN_WEIGHTS = re.compile(r"\.safetensors$|^pytorch_model")
# For a model whose weights are in no format that Skipstone reads.
_OTHER_FORMATS = {
    ".onnx": "ONNX",
    ".h5": "TensorFlow",
    ".msgpack": "Flax",
    ".tflite": "LiteRT",
    ".litertlm": "LiteRT",
    ".nemo": "NeMo",
    ".llamafile": "llamafile",
    ".pte": "ExecuTorch",
}
_REMEDY = (
    "Skipstone runs causal language models, which generate text. Choose one, such as "
    "HuggingFaceTB/SmolLM2-360M-Instruct."
)


def check_kind(model: str, config: Mapping[str, Any]) -> None:
    """Refuse a model whose config.json shows that it is no decoder of text."""
    classes, kind = _classes(config), config.get("model_type")
    if config.get("is_decoder") or _GENERATIVE.search(f"{classes} {config.get('auto_map')}"):
        return
    found = _heads(classes, _OTHER_HEADS)
    found += [what for types, what in _MODEL_TYPES.items() if re.fullmatch(types, str(kind)[:80])]
    if "_diffusers_version" in config:
        found.append("a part of a diffusion model")
    if config.get("is_encoder_decoder"):
        found.append("an encoder-decoder model")
    if found:
        name = next(iter(classes), kind or config.get("_class_name"))
        what = [*_heads(classes, _TEXT_HEADS), *found][0]
        raise ModelError(f"{model} is {what} ({name!a:.80}). {_REMEDY}")


def other_purpose(config: Mapping[str, Any], folder: Path) -> str | None:
    """What a decoder's files say that it is, unless that is a model that generates text."""
    with suppress(OSError):
        if b"Pooling" in (folder / SENTENCE_MODULES).read_bytes():
            return "an embedding model"
    classes = _classes(config)
    if not classes or any(map(_GENERATIVE.search, classes)):
        return None
    found = _heads(classes, _TEXT_HEADS)
    # GLM-4's own code gives this name to the whole model.
    if all(name.endswith("Model") and name != "ChatGLMModel" for name in classes):
        found.append("a bare backbone")
    return f"{found[0]} ({classes[0]!a:.80})" if found else None


def no_head_error(model: str, purpose: str) -> ModelError:
    return ModelError(
        f"{model} is {purpose}, saved without an LM head, so it cannot generate text. Choose "
        "another model, or save this one from AutoModelForCausalLM."
    )


def foreign_files_error(model: str, present: Collection[str]) -> ModelError | None:
    """For a model that lacks its config or weights, if its other files show what it is."""
    if "model_index.json" in present:
        return ModelError(f"{model} is a diffusion pipeline (it has model_index.json). {_REMEDY}")
    suffixes = {PurePosixPath(name).suffix for name in present}
    formats = [name for suffix, name in _OTHER_FORMATS.items() if suffix in suffixes]
    formats += ["OpenVINO"] * ("openvino_model.xml" in present)
    if formats and not any(_OWN_WEIGHTS.search(name) for name in present):
        return ModelError(
            f"{model} holds its weights in {formats[0]}'s format, which Skipstone does not read. "
            "Name the model that it was converted from, or a GGUF file of that."
        )
    return None


def _classes(config: Mapping[str, Any]) -> list[str]:
    classes = config.get("architectures")
    return [name for name in classes if isinstance(name, str)] if isinstance(classes, list) else []


def _heads(classes: list[str], heads: Mapping[str, str]) -> list[str]:
    return [what for name in classes for end, what in heads.items() if name.endswith(end)]
