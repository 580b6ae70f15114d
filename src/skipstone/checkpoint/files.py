"""A model's files other than its weights, and the errors for files that are absent or damaged."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from skipstone.checkpoint.kinds import foreign_files_error
from skipstone.checkpoint.schemes.config import read_scheme
from skipstone.errors import ModelError

CONFIG = "config.json"
TOKENIZER = "tokenizer.json"
TIKTOKEN = "tokenizer.model"  # A tiktoken file in GLM-4, and SentencePiece in other models.
TEKKEN = "tekken.json"  # Mistral's tokenizer, whose version also decides the chat format.
VOCAB, MERGES = "vocab.json", "merges.txt"
WORD_LIST = "vocab.txt"  # BERT's.
# Each set of files that a tokenizer can be read from, the best first.
_TOKENIZER_FORMS = ((TOKENIZER,), (TEKKEN,), (TIKTOKEN,), (VOCAB, MERGES), (WORD_LIST,))
TOKENIZER_CONFIG = "tokenizer_config.json"
ADDED_TOKENS = "added_tokens.json"
SPECIAL_TOKENS_MAP = "special_tokens_map.json"
TEMPLATE = "chat_template.jinja"
NAMED_TEMPLATES = "additional_chat_templates"  # A folder, with such files as tool_use.jinja.
# Optional files, which must be downloaded or copied with a model that has them.
EXTRAS = (
    "generation_config.json",
    TOKENIZER_CONFIG,
    ADDED_TOKENS,
    SPECIAL_TOKENS_MAP,
    TEMPLATE,
    "chat_template.json",
)
# In the config.json of a draft head in speculators' format, which has no tokenizer.
SPECULATOR_KEY = "speculators_model_type"
# In a derived generation_config.json: the messages that every chat with the model opens with.
OPENING_MESSAGES_KEY = "skipstone_opening_messages"

DOWNLOAD_AGAIN = "Download the model again."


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
        raise missing_from_folder(folder, CONFIG)
    config = read_json(file)
    read_scheme(config)
    return config


def read_generation_config(folder: Path) -> dict[str, Any]:
    file = folder / "generation_config.json"
    return read_json(file) if file.exists() else {}


def names_in(folder: Path) -> list[str]:
    """The files of a model's folder, named as the Hub would list them."""
    paths = (*folder.glob("*"), *folder.glob(f"{NAMED_TEMPLATES}/*"))
    return sorted(path.relative_to(folder).as_posix() for path in paths if path.is_file())


def tokenizer_files(present: Collection[str]) -> tuple[str, ...]:
    """Those of a model's files that its tokenizer is read from. Empty if it has no tokenizer."""
    return next((form for form in _TOKENIZER_FORMS if all(name in present for name in form)), ())


def extra_files(present: Collection[str]) -> list[str]:
    """The optional files that a model has, which must be downloaded or copied with it."""
    names = [name for name in EXTRAS if name in present]
    if TEKKEN in present and TOKENIZER in present and TEMPLATE not in present:
        names.append(TEKKEN)
    paths = map(PurePosixPath, sorted(present))
    return names + [
        str(path)
        for path in paths
        if str(path.parent) == NAMED_TEMPLATES and path.suffix == ".jinja"
    ]


def is_tiktoken(tokenizer_config: Mapping[str, Any]) -> bool:
    """Whether tokenizer.model is GLM-4's tiktoken file. ChatGLM2 and 3 use SentencePiece."""
    return tokenizer_config.get("tokenizer_class") == "ChatGLM4Tokenizer"


def missing_file_error(model: str, wanted: str, present: Collection[str]) -> ModelError:
    """Explain that a model lacks a file, with the remedy that its other files suggest."""
    suffixes = {PurePosixPath(name).suffix for name in present}
    if wanted == TOKENIZER:
        remedy = (
            f"It has no {TEKKEN}, {TIKTOKEN}, or {VOCAB} with {MERGES} either. Add the tokenizer's "
            "files of the model that it was trained from."
        )
    elif "adapter_config.json" in present:
        remedy = (
            "It has an adapter's config, so it needs the adapter_model.safetensors that PEFT saves."
        )
    elif "params.json" in present:
        remedy = (
            "It is only in Mistral's or Meta's own layout (params.json). Name a copy in the "
            "Hugging Face layout, or a GGUF file of it."
        )
    elif foreign := foreign_files_error(model, present):
        return foreign
    elif ".safetensors" not in suffixes and ".gguf" in suffixes:
        remedy = "Name a language model's GGUF file, not a vision encoder or an importance matrix."
    elif any(name.startswith("pytorch_model_fsdp") for name in present) or ".distcp" in suffixes:
        remedy = (
            "It is FSDP's own checkpoint: join its shards with `accelerate merge-weights`, or if "
            "it has one pytorch_model_fsdp.bin, rename that to pytorch_model.bin."
        )
    elif "zero_to_fp32.py" in present:
        remedy = "It is DeepSpeed's own checkpoint: run its zero_to_fp32.py to gather the weights."
    elif wanted != CONFIG and suffixes & {".safetensors", ".bin", ".pt", ".pth"}:
        remedy = (
            "If one of its files holds all the weights under transformers' names, rename that to "
            "model.safetensors or pytorch_model.bin. Otherwise, download the model again."
        )
    else:
        remedy = "Name a model in the Hugging Face format, or download this one again."
    return ModelError(f"{model} has no {wanted}. {remedy}")


def missing_from_folder(folder: Path, wanted: str) -> ModelError:
    try:
        return missing_file_error(str(folder), wanted, [path.name for path in folder.iterdir()])
    except OSError as error:
        raise ModelError(
            f"Cannot read the model folder {folder}: {error.strerror}. Check the path."
        ) from error
