"""Which files make up a checkpoint, and what to tell the user when one is absent or damaged."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from skipstone.checkpoint.multimodal import is_multimodal, reads_images
from skipstone.errors import ModelError

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
# What `skipstone quantize` writes in their place.
MANIFEST, QUANTIZED_WEIGHTS = "quantized.json", "quantized.safetensors"
TOKENIZER = "tokenizer.json"
TIKTOKEN = "tokenizer.model"  # What ChatGLM has in its place. Other models' is SentencePiece's.
TOKENIZER_CONFIG = "tokenizer_config.json"
# A model may lack these, but behaves wrongly if it has one and it is left behind.
EXTRAS = (
    "generation_config.json",
    TOKENIZER_CONFIG,
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)
# In the config.json of a speculator, which has no tokenizer of its own.
SPECULATOR_KEY = "speculators_model_type"

DOWNLOAD_AGAIN = "Download the model again."
QUANTIZE_AGAIN = "Copy the folder again, or run `skipstone quantize` again."


def read_json(file: Path, remedy: str | None = None) -> dict[str, Any]:
    """The JSON object in a file."""
    absent = remedy or DOWNLOAD_AGAIN
    remedy = remedy or f"Repair it, or delete {file.resolve()} and download the model again."
    try:
        value = json.loads(file.read_bytes())
    except OSError as error:
        raise ModelError(f"Cannot read {file}: {error.strerror}. {absent}") from error
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{file} is not valid JSON ({error}). {remedy}") from error
    if not isinstance(value, dict):
        raise ModelError(f"{file} does not hold a JSON object. {remedy}")
    return value


def read_config(folder: Path) -> dict[str, Any]:
    """The model's configuration, unless it shows that the weights cannot be read."""
    file = folder / CONFIG
    if not file.exists():
        raise missing_file_error(str(folder), CONFIG, _names(folder))
    config = read_json(file)
    # transformers also obeys a text part's, which may have it fetch kernels. MLX writes the last.
    parts = (part for part in (config, *config.values()) if isinstance(part, dict))
    declared = next(filter(None, (part.get("quantization_config") for part in parts)), None)
    if scheme := declared or config.get("quantization"):
        method = scheme.get("quant_method") if isinstance(scheme, dict) else None
        raise ModelError(
            f"{file} describes weights that are already quantized ({method or 'unnamed method'}). "
            "Use the model's original bf16, f16 or f32 checkpoint: Skipstone quantizes it by "
            "itself."
        )
    return config


def tokenizer_names(config: Mapping[str, Any]) -> list[str]:
    """The files that a model's tokenizer can be read from, the best first."""
    return [TOKENIZER, TIKTOKEN] if config.get("model_type") == "chatglm" else [TOKENIZER]


def is_tiktoken(tokenizer_config: Mapping[str, Any]) -> bool:
    """Whether tokenizer.model is GLM-4's. That of ChatGLM2 and 3 is SentencePiece's."""
    return tokenizer_config.get("tokenizer_class") == "ChatGLM4Tokenizer"


def shard_names(index: Path, whole: bool = False) -> list[str]:
    """The files that an index of shards lists, relative to its folder.

    Unless the `whole` model is wanted, those that only serve to read images are left out.
    """
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ModelError(f"{index} lists no tensors under weight_map. {DOWNLOAD_AGAIN}")
    for name in weight_map.values():
        if not _stays_inside(name):
            raise ModelError(
                f"{index} lists the shard {name!r}, which is not a file inside the model's "
                f"folder. {DOWNLOAD_AGAIN}"
            )
    config = index.with_name(CONFIG)
    if not whole and config.is_file() and is_multimodal(read_json(config)):
        weight_map = {name: file for name, file in weight_map.items() if not reads_images(name)}
    return sorted(set(weight_map.values()))


def is_quantized(folder: Path) -> bool:
    return (folder / MANIFEST).is_file() or (folder / QUANTIZED_WEIGHTS).is_file()


def weight_files(folder: Path, whole: bool = False) -> list[Path]:
    """The folder's weights files, all present. A single file wins over an index."""
    if is_quantized(folder):
        if not (folder / QUANTIZED_WEIGHTS).is_file():
            raise ModelError(f"{folder} has no {QUANTIZED_WEIGHTS}. {QUANTIZE_AGAIN}")
        return [folder / QUANTIZED_WEIGHTS]
    if (folder / WEIGHTS).is_file():
        return [folder / WEIGHTS]
    if not (folder / INDEX).is_file():
        raise missing_file_error(str(folder), WEIGHTS, _names(folder))
    shards = [folder / name for name in shard_names(folder / INDEX, whole)]
    for shard in shards:
        if not shard.is_file():
            raise ModelError(f"{shard} is missing, though {INDEX} lists it. {DOWNLOAD_AGAIN}")
    return shards


def stored_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in weight_files(folder))


def missing_file_error(model: str, wanted: str, present: Collection[str]) -> ModelError:
    """Explain that a model lacks a file, with the remedy that its other files suggest."""
    suffixes = {PurePosixPath(name).suffix for name in present}
    if wanted == TOKENIZER:
        remedy = "Load its tokenizer with transformers and call save_pretrained() to write one."
    elif "adapter_config.json" in present:
        remedy = "It is an adapter: merge it into its base model, and use the result."
    elif ".safetensors" not in suffixes and ".gguf" in suffixes:
        remedy = (
            "Its weights are GGUF: use the original safetensors model that they were made from."
        )
    elif ".safetensors" not in suffixes and suffixes & {".bin", ".pt", ".pth"}:
        remedy = (
            "Its weights are PyTorch pickles (.bin): load them with transformers and call "
            "save_pretrained() to write safetensors."
        )
    else:
        remedy = "Name a model in the Hugging Face format, or download this one again."
    return ModelError(f"{model} has no {wanted}. {remedy}")


def _stays_inside(name: object) -> bool:
    # Judged by name, since the files of a cached download are links that lead out of the folder.
    if not isinstance(name, str) or not name or any(char in name for char in "\\:\0"):
        return False
    if len(name.encode(errors="replace")) > 255:  # The system would refuse to look for it.
        return False
    path = PurePosixPath(name)
    return not path.is_absolute() and ".." not in path.parts


def _names(folder: Path) -> list[str]:
    try:
        return [path.name for path in folder.iterdir()]
    except OSError as error:
        raise ModelError(
            f"Cannot read the model folder {folder}: {error.strerror}. Check the path."
        ) from error
