"""Training examples: one file for each conversation, read when a step needs it."""

import hashlib
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save

from skipstone.train.files import write_atomic

_log = logging.getLogger("skipstone")

TOP_K = 16  # How many of the target's likeliest tokens are kept for a position.
_HEADER_BYTES = 1024


@dataclass(frozen=True)
class Example:
    """One conversation, with the target's outputs for every token but the last."""

    token_ids: NDArray[np.int32]
    hidden_states: NDArray[Any]  # bf16, [tokens - 1, taps, hidden].
    # Both [tokens - 1 - reply_start, TOP_K], best first: what follows each token of the reply.
    top_ids: NDArray[np.int32]
    top_logprobs: NDArray[np.float32]

    @property
    def reply_start(self) -> int:
        return len(self.hidden_states) - len(self.top_ids)


def example_key(token_ids: Sequence[int]) -> str:
    """A hash of the tokens, so an example is made once however the input is reordered or grows."""
    return hashlib.sha256(np.asarray(token_ids, "<i4").tobytes()).hexdigest()[:24]


def max_example_bytes(tokens: int, taps: int, hidden: int) -> int:
    return _HEADER_BYTES + tokens * (4 + 2 * taps * hidden + 8 * TOP_K)


class ExampleStore:
    """A folder of examples, each in a file named for its key."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self.rows: dict[str, int] = {}  # By key: the number of reply positions to train on.
        self.nbytes = 0
        for file in sorted(folder.glob("*.safetensors")):
            try:
                with safe_open(file, framework="numpy") as tensors:
                    self.rows[file.stem] = tensors.get_slice("top_ids").get_shape()[0]
                self.nbytes += file.stat().st_size
            except SafetensorError:
                _log.warning("%s is damaged, so it is dropped.", file)
                file.unlink()

    def add(self, key: str, example: Example) -> None:
        states = example.hidden_states.astype(ml_dtypes.bfloat16, copy=False)
        content = save(vars(example) | {"hidden_states": states})
        write_atomic(self._file(key), content)
        self.rows[key] = len(example.top_ids)
        self.nbytes += len(content)

    def read(self, key: str) -> Example:
        return Example(**load_file(self._file(key)))

    def prefetch(self, keys: Sequence[str]) -> None:
        """Have the system fetch these from the disk while a step runs."""
        for key in keys if hasattr(os, "posix_fadvise") else ():
            with self._file(key).open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_WILLNEED)

    def read_field(self, key: str, name: str) -> NDArray[Any]:
        """One field, without the cost of the states."""
        with safe_open(self._file(key), framework="numpy") as tensors:
            tensor: NDArray[Any] = tensors.get_tensor(name)
        return tensor

    def _file(self, key: str) -> Path:
        return self._folder / f"{key}.safetensors"
