"""What training leaves in a checkpoint: wrappers' prefixes, run folders, and partial saves."""

import logging
import re
from collections.abc import Collection, Mapping
from pathlib import Path

from skipstone.checkpoint.files import CONFIG, DOWNLOAD_AGAIN
from skipstone.checkpoint.stored import StoredTensor

# torch.compile, FSDP and activation checkpointing may wrap any module.
_INNER_WRAPPERS = re.compile(r"\b_(?:orig_mod|(?:fsdp|checkpoint)_wrapped_module)\.")
# DDP or DeepSpeed, TRL's value head and PEFT wrap the whole model.
_OUTER_WRAPPERS = re.compile(r"^(?:(?:module|pretrained_model|base_model\.model)\.)+")
_RUN_CHECKPOINT = re.compile(r"checkpoint-([0-9]{1,18})")
_OUTSIDE_THE_BODY = ("model.", "lm_head.", "mtp.")


def unwrap(tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """The tensors under the names that they had before the model was wrapped for training."""
    if _has_adapter(tensors):  # Left as it is, so that it cannot run without its adapter.
        return dict(tensors)
    return {unwrapped_name(name): stored for name, stored in tensors.items()}


def unwrapped_name(name: str) -> str:
    return _OUTER_WRAPPERS.sub("", _INNER_WRAPPERS.sub("", name))


def with_one_model_prefix(tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """A model saved without its head has no `model.`, and one saved inside a trainer has two."""
    if "model.model.norm.weight" in tensors:
        return {name.removeprefix("model."): stored for name, stored in tensors.items()}
    if "norm.weight" in tensors and "model.norm.weight" not in tensors:
        return {
            name if name.startswith(_OUTSIDE_THE_BODY) else f"model.{name}": stored
            for name, stored in tensors.items()
        }
    return dict(tensors)


def remedy_for_missing(name: str, present: Collection[str]) -> str:
    """What to do about a checkpoint that has these tensors, but not `name`."""
    if _has_adapter(present):
        return (
            "It was saved with an adapter that is not merged. Call merge_and_unload() before "
            "saving, or save the adapter alone with save_pretrained() and name its folder."
        )
    if any(other.endswith("_flat_param") for other in present):
        return "It holds FSDP's flattened parameters. Save it again with a FULL_STATE_DICT."
    if name == "lm_head.weight":
        return (
            "If it was saved without its LM head, save the causal model. If its head is its "
            "embedding, set tie_word_embeddings to true in config.json. Otherwise, download the "
            "model again."
        )
    return DOWNLOAD_AGAIN


def remedy_for_shape(name: str, stored: tuple[int, ...], wanted: tuple[int, ...]) -> str:
    if 0 in stored or len(stored) == 1 < len(wanted):
        return (
            "DeepSpeed's ZeRO-3 and FSDP save such tensors unless they gather the weights first. "
            "Run the checkpoint's zero_to_fp32.py, or save it again with a FULL_STATE_DICT."
        )
    if name in ("model.embed_tokens.weight", "lm_head.weight") and stored[1:] == wanted[1:]:
        return (
            f"If the embeddings were resized, set vocab_size to {stored[0]} in config.json. "
            "Otherwise undo any edit to config.json, or download the model again."
        )
    return "Undo any edit to config.json, or download the model again."


def latest_checkpoint(folder: Path) -> Path:
    """The last checkpoint-N of a trainer's run that saved no final model. Otherwise `folder`."""
    steps = {
        int(match[1]): path
        for path in folder.glob("checkpoint-*")
        if (match := _RUN_CHECKPOINT.fullmatch(path.name)) and _has_weights(path)
    }
    if not steps or _has_weights(folder):
        return folder
    latest = steps[max(steps)]
    logging.getLogger("skipstone").warning(
        "%s holds a training run and no final model, so its last checkpoint is used: %s.",
        folder,
        latest.name,
    )
    return latest


def _has_weights(folder: Path) -> bool:
    """Trainers also save a config and a tokenizer in a run's folder as they start."""
    configs = (folder / name for name in (CONFIG, "adapter_config.json"))
    weights = (folder.glob(pattern) for pattern in ("*.safetensors", "*_model*.bin"))
    return any(config.is_file() for config in configs) and any(map(any, weights))


def _has_adapter(names: Collection[str]) -> bool:
    return any(".lora_A." in name or ".base_layer." in name for name in names)
