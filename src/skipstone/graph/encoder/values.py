"""The terms that an encoder's equations have beside those of `graph/values.py`.

A sequence is a text or a tile of an image, and has a row for each token or patch. A pass joins
whole sequences with no padding, and a sequence's output does not depend on the others.
"""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from skipstone.graph.values import Tensor, Value

# As sentence-transformers names them.
PoolingMode: TypeAlias = Literal[
    "cls", "mean", "max", "lasttoken", "weightedmean", "mean_sqrt_len_tokens"
]


class Input(Value):
    """The caller's floats of that name, [rows, width]."""

    name: str
    width: int


class Lookup(Value):
    """The rows of `table` that the caller's integers of that name, [rows], select."""

    name: str
    table: Tensor


class LayerNorm(Value):
    x: Value
    weight: Tensor
    bias: Tensor | None
    eps: float


class ExactGelu(Value):
    """x (1 + erf(x / sqrt(2))) / 2"""

    x: Value


class Tanh(Value):
    x: Value


class Relu(Value):
    x: Value


class AxialRope(Value):
    """NeoX-style: rotates dimensions i and i + n of each head, where n is half of its size.

    The angle is `inv_freq[i]` times the row's position on the axis `axes[i]`. Positions are the
    caller's integers of that name, [rows, axes]. A text has one axis, and an image two.
    """

    x: Value
    name: str
    inv_freq: tuple[float, ...]
    axes: tuple[int, ...]


@dataclass(frozen=True)
class RelativeBias:
    """Adds `table[bucket, head]` to a score, by how many rows the key is after the query."""

    table: Tensor
    # For the distances from -n to n. A longer distance has the bucket at its end.
    buckets: tuple[int, ...]


class SelfAttention(Value):
    """Softmax attention in both directions, within each sequence."""

    q: Value
    k: Value
    v: Value
    heads: int
    dim: int
    radius: int | None = None  # A query sees only the keys that are at most this many rows away.
    bias: RelativeBias | None = None


class Merge(Value):
    """Makes one row of every `rows` consecutive ones: side by side, or their mean."""

    x: Value
    rows: int
    mode: Literal["concat", "mean"]


class Pool(Value):
    """Makes one row of each sequence, with the results of the modes side by side."""

    x: Value
    modes: tuple[PoolingMode, ...]


@dataclass(frozen=True)
class TextEncoder:
    """An encoder of text, as its architecture describes it.

    Its inputs are "token_ids", "token_types" (0, or 1 in a pair's second text) and "positions".
    """

    hidden: Value  # The last hidden state of each token.
    width: int
    context: int  # The most tokens in a sequence.
    first_position: int = 0  # RoBERTa and MPNet count positions from their padding token's id + 1.
    logits: Value | None = None  # If it is a classifier or a reranker: a row for each sequence.
    num_labels: int = 0
