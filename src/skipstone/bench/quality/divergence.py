"""KL divergence between two models' predictions, exactly and as llama.cpp works it out.

llama-perplexity scores a model against a file of reference log-probabilities. Writing our
reference in that format makes it score the same tokens and positions that we do:

    "_logits_", then int32s: context, vocabulary size, windows, and every window's tokens;
    for each scored position: float32 scale, float32 floor, and a uint16 code for each token,
    padded to an even count. A token's log-probability is `floor + scale * code`.

The codes span at most 16 nats below the likeliest token, and llama-perplexity leaves out every
token whose reference log-probability is -16 or less. That shifts the result slightly, so a figure
that is compared with its own is worked out in the same way.
"""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from skipstone.backends.protocol import Floats

Doubles: TypeAlias = NDArray[np.float64]

_RANGE_NATS = 16
_MAX_CODE = 65535


def log_softmax(logits: Floats) -> Doubles:
    shifted = logits.astype(np.float64)
    shifted -= shifted.max(axis=-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return shifted


def kl_divergence(reference: Doubles, candidate: Doubles) -> Doubles:
    """KL(reference || candidate) in nats, for each row of log-probabilities."""
    return np.asarray((np.exp(reference) * (reference - candidate)).sum(axis=-1))


def clipped_kl_divergence(reference: Doubles, candidate: Doubles) -> Doubles:
    """`kl_divergence` as llama-perplexity would give it, from the reference stored in 16 bits."""
    rows = _encode(reference)
    stored = (rows["floor"] + rows["scale"] * rows["codes"][:, : reference.shape[1]]).astype(float)
    terms = np.exp(stored) * (stored - candidate)
    return np.asarray(terms.sum(axis=-1, where=stored > -_RANGE_NATS))


def write_reference(
    file: Path, windows: NDArray[np.int32], vocab_size: int, blocks: Iterable[Doubles]
) -> None:
    """`blocks` are the log-probabilities of the scored positions, in order, some rows at a time."""
    with file.open("wb") as stream:
        stream.write(b"_logits_")
        stream.write(np.array([windows.shape[1], vocab_size, len(windows)], np.int32).tobytes())
        stream.write(windows.tobytes())
        for block in blocks:
            stream.write(_encode(block).tobytes())


def stored_perplexity(file: Path, vocab_size: int, targets: NDArray[np.int32]) -> float:
    """The perplexity of `targets` under the reference in this file."""
    layout = _row_layout(vocab_size)
    rows = np.memmap(file, layout, "r", file.stat().st_size - len(targets) * layout.itemsize)
    codes = rows["codes"][np.arange(len(targets)), targets]
    return math.exp(-np.mean(rows["floor"][:, 0] + rows["scale"][:, 0] * codes, dtype=float))


def _row_layout(vocab_size: int) -> np.dtype[Any]:
    padded = vocab_size + vocab_size % 2
    return np.dtype([("scale", "f4", (1,)), ("floor", "f4", (1,)), ("codes", "u2", (padded,))])


def _encode(logprobs: Doubles) -> NDArray[Any]:
    count, vocab = logprobs.shape
    top = logprobs.max(axis=-1, keepdims=True)
    floor = np.maximum(logprobs.min(axis=-1, keepdims=True), top - _RANGE_NATS)
    scale = (top - floor) / _MAX_CODE
    rows = np.zeros(count, _row_layout(vocab))
    rows["scale"], rows["floor"] = scale, floor
    rows["codes"][:, :vocab] = np.rint(np.maximum(logprobs - floor, 0) / np.where(scale, scale, 1))
    return rows
