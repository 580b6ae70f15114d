"""Models of kinds that do not generate text, and the errors that say what each is."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from skipstone.errors import ModelError

SENTENCE_MODULES = "modules.json"  # sentence-transformers' list of a model's stages.

# By the end of the name of a class in config.json's `architectures`.
_HEADS = {
    "ForSequenceClassification": "a classifier, a reranker or a reward model",
    "ForTokenClassification": "a token classifier",
    "ForMultipleChoice": "a classifier",
    "ForQuestionAnswering": "a model that marks answers in a text",
    "RewardModel": "a reward model",
    "ForMaskedLM": "an encoder that fills in masked words",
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
    """Refuse a model whose config.json shows that it was made for another task."""
    classes, kind = _classes(config), config.get("model_type")
    if config.get("is_decoder") or any(map(_GENERATIVE.search, classes)):
        return
    found = [what for name in classes for end, what in _HEADS.items() if name.endswith(end)]
    found += [what for types, what in _MODEL_TYPES.items() if re.fullmatch(types, str(kind)[:80])]
    if "_diffusers_version" in config:
        found.append("a part of a diffusion model")
    if config.get("is_encoder_decoder"):
        found.append("an encoder-decoder model")
    if found:
        name = next(iter(classes), kind or config.get("_class_name"))
        raise ModelError(f"{model} is {found[0]} ({name!a:.80}). {_REMEDY}")


def check_head(model: str, config: Mapping[str, Any], folder: Path) -> None:
    """For a decoder that stores no LM head. That is fine if its embedding was trained as one."""
    with suppress(OSError):
        if b"Pooling" in (folder / SENTENCE_MODULES).read_bytes():
            raise ModelError(f"{model} is an embedding model, saved without an LM head. {_REMEDY}")
    classes = _classes(config)
    bare = classes and all(n.endswith("Model") and not _GENERATIVE.search(n) for n in classes)
    if bare and config.get("tie_word_embeddings") is False:
        raise ModelError(
            f"{model} was saved without its LM head ({classes[0]!a:.80}), as embedding models are, "
            "so it cannot generate text. Choose another, or save it from AutoModelForCausalLM."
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
