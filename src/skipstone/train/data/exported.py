"""Training data from the hidden-state files that speculators, vLLM and `serve` export."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path

import ml_dtypes  # noqa: F401 (teaches NumPy the type that speculators saves)
import numpy as np
from safetensors import SafetensorError, safe_open

from skipstone.backends.protocol import Backend
from skipstone.datafiles.text import DataFileError
from skipstone.errors import RequestError
from skipstone.export.file import FORMAT_VERSION
from skipstone.export.states import choose_layers
from skipstone.text.tokenizer import common_prefix_length
from skipstone.train.data.collector import TopLogprobs, make_example, top_logprobs
from skipstone.train.data.inputs import MAX_TOKENS, ExampleInput
from skipstone.train.examples import Example
from skipstone.train.target import TargetModel

_log = logging.getLogger("skipstone")

_HEAD_ROWS = 64  # Logits are wide, so only this many rows of them exist at once.


def read_exported(
    folder: Path, target: TargetModel, taps: Sequence[int] | None
) -> tuple[list[ExampleInput], list[int]]:
    """The inputs, and their layers but the last. A file that names none is taken to hold `taps`."""
    inner = folder / "hidden_states"
    files = sorted((inner if inner.is_dir() else folder).glob("*.safetensors"))
    if not files:
        raise DataFileError(f"{folder} holds no hidden states. Name the folder they were saved in.")
    last = target.num_layers
    assumed = [*taps, last] if taps else list(choose_layers(None, last))
    marker, inputs, layers = _generation_prompt(target), [], None
    for file in files:
        ids, found, prompt_tokens = _inspect(file, target, assumed)
        if found != (layers := layers or found):
            raise DataFileError(
                f"{file} holds the layers {found}, and the files before it {layers}. Keep one kind."
            )
        start = prompt_tokens if 0 < prompt_tokens < len(ids) else _reply_start(ids, marker)
        ids = ids[: min(MAX_TOKENS, target.plan.context)]
        if start < len(ids) - 1:
            inputs.append(ExampleInput(ids, start, file))
    if skipped := len(files) - len(inputs):
        _log.warning("%d files in %s hold no reply, and are left out.", skipped, folder)
    return inputs, (layers or assumed)[:-1]


def example_from_states(backend: Backend, item: ExampleInput) -> Example:
    """Apply the target's LM head to the last layer's states now, so that no epoch has to."""
    assert item.states_file
    with safe_open(item.states_file, framework="numpy") as tensors:
        states = tensors.get_tensor("hidden_states")[: len(item.token_ids) - 1].astype(np.float32)
    if not np.isfinite(states).all():
        raise DataFileError(f"{item.states_file} holds NaN or infinity. Export it again.")
    tops: list[TopLogprobs] = []
    for start in range(item.reply_start, len(states), _HEAD_ROWS):
        last = np.ascontiguousarray(states[start : start + _HEAD_ROWS, -1])
        tops += top_logprobs(backend, backend.head(last))
    return make_example(item.token_ids, np.ascontiguousarray(states[:, :-1]), tops)


def _inspect(
    file: Path, target: TargetModel, assumed: list[int]
) -> tuple[list[int], list[int], int]:
    """A file's tokens, its layers and, if it says, its prompt's length."""
    try:
        with safe_open(file, framework="numpy") as tensors:
            metadata, ids = tensors.metadata() or {}, tensors.get_tensor("token_ids")
            shape = tensors.get_slice("hidden_states").get_shape()
        layers = list(
            choose_layers(json.loads(metadata.get("layers", str(assumed))), target.num_layers)
        )
        version = int(metadata.get("skipstone_hidden_states_version", FORMAT_VERSION))
        prompt_tokens = int(metadata.get("prompt_tokens", 0))
    except (SafetensorError, OSError, ValueError) as error:
        raise DataFileError(
            f"{file} is not a file of this model's hidden states ({error}). Remove it."
        ) from error
    if version > FORMAT_VERSION:
        raise DataFileError(f"{file} is of version {version}. Upgrade Skipstone to read it.")
    if len(layers) < 2 or layers[-1] != target.num_layers:
        raise DataFileError(
            f"{file} holds the layers {layers}. Export them with layer {target.num_layers} last, "
            "after at least one other."
        )
    expected = [ids.size, len(layers), target.hidden_size]
    known = (
        ids.ndim == 1 and ids.dtype.kind == "i" and ((ids >= 0) & (ids < target.vocab_size)).all()
    )
    if shape != expected or not known:
        raise DataFileError(
            f"{file} does not fit this model: its states are {shape} where {expected} is needed, "
            "or its token ids are not the model's. Check the model, and --layers."
        )
    return ids.tolist(), layers, prompt_tokens


def _generation_prompt(target: TargetModel) -> list[int]:
    """The tokens that the chat template puts before a reply."""
    messages = [{"role": "user", "content": "?"}]
    try:
        bare, asking = (
            target.chat.prompt(messages, add_generation_prompt=asks).token_ids
            for asks in (False, True)
        )
    except RequestError:
        return []
    return asking[common_prefix_length(bare, asking) :]


def _reply_start(ids: list[int], marker: list[int]) -> int:
    """The position after the first `marker`. Text without one is all reply."""
    size = len(marker)
    return next((at + size for at in range(len(ids)) if size and ids[at : at + size] == marker), 1)
