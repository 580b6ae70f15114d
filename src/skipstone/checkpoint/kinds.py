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
_ENCODER_TYPES = r".*bert.*|electra|mpnet|longformer|big_bird"
_MODEL_TYPES = {
    _ENCODER_TYPES: "an encoder",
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
    "Skipstone runs causal language models, text embedders and rerankers. Choose one, such as "
    "HuggingFaceTB/SmolLM2-360M-Instruct."
)
_POOLING_REMEDY = (
    "To embed or to rerank with it, use `skipstone serve`, `skipstone embed`, `LLM.embed` or "
    "`LLM.score`."
)
# Heads that give something for each token or choice, and so no vector or score for a text.
_UNPOOLED_HEADS = (
    *("ForTokenClassification", "ForMultipleChoice", "ForQuestionAnswering", "RewardModel"),
)


def has_head(config: Mapping[str, Any], *endings: str) -> bool:
    """Whether the class that saved the model has a name with one of these endings."""
    return any(name.endswith(endings) for name in _classes(config))


def has_unpooled_head(config: Mapping[str, Any]) -> bool:
    return has_head(config, *_UNPOOLED_HEADS)


def label_count(config: Mapping[str, Any]) -> int:
    """A classifier's outputs, as transformers counts them."""
    labels, stated = config.get("id2label"), config.get("num_labels")
    return len(labels) if isinstance(labels, dict) else stated if type(stated) is int else 2


def is_encoder(config: Mapping[str, Any]) -> bool:
    kind = str(config.get("model_type"))[:80]
    return not _generates(config) and bool(re.fullmatch(_ENCODER_TYPES, kind))


def is_bare_decoder(config: Mapping[str, Any]) -> bool:
    """Whether it seems to be saved with no LM head, and with no embedding to stand in for one."""
    untied = config.get("tie_word_embeddings") is False
    return untied and has_head(config, "Model") and not _generates(config)


def is_bidirectional(config: Mapping[str, Any]) -> bool:
    """Whether a decoder's config lets each token of a text see those after it."""
    both_ways = config.get("use_bidirectional_attention") in (True, "all")
    return both_ways or config.get("is_causal") is False


def check_kind(model: str, config: Mapping[str, Any], *, pooling: bool = False) -> None:
    """Refuse a model whose config.json shows that it is no decoder of text.

    With `pooling`, an encoder of text is allowed too.
    """
    classes, kind = _classes(config), config.get("model_type")
    if _generates(config) or (pooling and is_encoder(config)):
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
        pools = is_encoder(config) and not has_unpooled_head(config)
        remedy = f"It generates no text. {_POOLING_REMEDY}" if pools else _REMEDY
        raise ModelError(f"{model} is {what} ({name!a:.80}). {remedy}")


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


def no_head_error(model: str, config: Mapping[str, Any], purpose: str) -> ModelError:
    other_use = "" if has_unpooled_head(config) else f" {_POOLING_REMEDY}"
    return ModelError(
        f"{model} is {purpose}, saved without an LM head, so it cannot generate text. Choose "
        f"another model, or save this one from AutoModelForCausalLM.{other_use}"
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


def _generates(config: Mapping[str, Any]) -> bool:
    named = f"{_classes(config)} {config.get('auto_map')}"
    return bool(config.get("is_decoder") or _GENERATIVE.search(named))


def _classes(config: Mapping[str, Any]) -> list[str]:
    classes = config.get("architectures")
    return [name for name in classes if isinstance(name, str)] if isinstance(classes, list) else []


def _heads(classes: list[str], heads: Mapping[str, str]) -> list[str]:
    return [what for name in classes for end, what in heads.items() if name.endswith(end)]
