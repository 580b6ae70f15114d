"""The terms in which an architecture is written: values, and the equations between them.

A graph says nothing of threads, pages or weight formats.
"""

import math
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Literal, dataclass_transform


@dataclass(frozen=True)
class View:
    """How a tensor is made from a stored one: select `rows`, then add `offset`."""

    name: str
    shape: tuple[int, ...]
    rows: Sequence[int] | None = None
    offset: float = 0.0


@dataclass(frozen=True)
class Tensor:
    """A tensor of the checkpoint or a view of one, and the shape that it must have.

    `TensorSource.read` gives its values. A view has a name of its own, derived from its source's.
    """

    name: str
    shape: tuple[int, ...]
    from_target: bool = False  # In a drafter's graph: the tensor is in the target's checkpoint.
    view: View | None = None

    @property
    def source(self) -> View:
        return self.view or View(self.name, self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def take(self, rows: Iterable[int]) -> "Tensor":
        """These rows, in this order."""
        known = range(self.shape[0]) if self.source.rows is None else self.source.rows
        taken: Sequence[int]
        if isinstance(rows, range) and rows.step == 1:
            taken, label = known[rows.start : rows.stop], f"[{rows.start}:{rows.stop}]"
        else:
            taken = tuple(known[row] for row in rows)
            label = f"[#{zlib.crc32(repr(taken).encode()):08x}]"
        return self._with_view(
            label, (len(taken), *self.shape[1:]), replace(self.source, rows=taken)
        )

    def plus(self, offset: float) -> "Tensor":
        """This tensor plus a constant, in float32."""
        view = replace(self.source, offset=self.source.offset + offset)
        return self._with_view(f"{offset:+g}", self.shape, view) if offset else self

    def _with_view(self, label: str, shape: tuple[int, ...], view: View) -> "Tensor":
        return replace(self, name=self.name + label, shape=shape, view=view)


@dataclass(frozen=True)
class Projection:
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None

    def take(self, outputs: Sequence[int]) -> "Projection":
        return Projection(self.weight.take(outputs), self.bias and self.bias.take(outputs))

    def split(self, *widths: int) -> list["Projection"]:
        """The projections that a checkpoint stores as one, one after the other."""
        return [self.take(range(*bounds)) for bounds in pairwise(accumulate(widths, initial=0))]


@dataclass(frozen=True)
class Heads:
    queries: int
    kv: int
    dim: int


@dataclass(frozen=True)
class RopeFrequencies:
    inv_freq: tuple[float, ...]  # Radians per position, for each pair of dimensions.
    factor: float  # Multiplies the rotated queries and keys.
    context: int  # The most positions that they are meant for.


@dataclass_transform(eq_default=False)
class Value:
    """A vector for each token. Each subclass is a dataclass that compares by identity."""

    def __init_subclass__(cls) -> None:
        dataclass(cls, eq=False, repr=False)

    def __add__(self, other: "Value") -> "Value":
        return Add(self, other)

    def __mul__(self, other: "Value") -> "Value":
        return Multiply(self, other)


class Add(Value):
    left: Value
    right: Value


class Multiply(Value):
    left: Value
    right: Value


class Scale(Value):
    """Times a number, or times a tensor that holds one."""

    x: Value
    factor: float | Tensor


class Columns(Value):
    """Those of `x` from `start` on, and as many as the value that they multiply has."""

    x: Value
    start: int


class Embed(Value):
    table: Tensor
    scale: float = 1.0


class HiddenInput(Value):
    """Hidden states that the caller passes in, in the order in which the graph first uses them."""

    width: int


class Concat(Value):
    parts: Sequence[Value]


class RmsNorm(Value):
    """Normalizes each group of as many columns as `weight` has: the whole vector, or a head."""

    x: Value
    weight: Tensor
    eps: float


class UnitNorm(Value):
    """An RMSNorm without a weight, of each head of attention's values."""

    x: Value
    eps: float


class Linear(Value):
    x: Value
    projection: Projection


class Silu(Value):
    x: Value


class Gelu(Value):
    """The tanh approximation."""

    x: Value


class Sigmoid(Value):
    x: Value


class Softcap(Value):
    """limit tanh(x / limit)"""

    x: Value
    limit: float


class Rope(Value):
    """NeoX-style: rotates dimensions i and i + n of each head, by position times frequency i."""

    x: Value
    frequencies: RopeFrequencies


class Attention(Value):
    """Causal softmax attention, in which groups of query heads share a KV head.

    Layers that are given the very same `k` and `v` share their place in the KV cache.
    """

    q: Value
    k: Value
    v: Value
    heads: Heads
    window: int = 0  # The sliding window, which includes the query's position. 0 is no limit.
    first_position: int = 0  # Earlier positions have no keys.
    scale: float | None = None  # Of the scores, if it is not 1 / sqrt(dim).
    # For each query head, one more score in the softmax, whose value is zero.
    sinks: Tensor | None = None
    softcap: float = 0.0  # Unless it is 0, the limit of a `Softcap` on the scaled scores.


@dataclass(frozen=True)
class DeltaHeads:
    keys: int
    values: int  # Each key head serves a run of value heads.
    key_dim: int
    value_dim: int
    conv_kernel: int


class GatedDelta(Value):
    """A Gated DeltaNet layer. Each value head has a recurrent state, the matrix S. For each token:

    q, k, v = SiLU(causal convolution of qkv), with q and k of the lengths key_dim^-1/2 and 1
    S *= exp(-exp(a_log) softplus(a + dt_bias))
    S += sigmoid(b) k (v - S^T k)^T
    y = RmsNorm(S^T q) SiLU(z)
    """

    inputs: Sequence[Value]  # qkv, z, b and a.
    heads: DeltaHeads
    conv_weight: Tensor
    a_log: Tensor
    dt_bias: Tensor
    norm_weight: Tensor
    eps: float

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.conv_weight, self.a_log, self.dt_bias, self.norm_weight


@dataclass(frozen=True)
class Expert:
    """Wdown (act(Wgate x) * Wup x)"""

    gate: Projection
    up: Projection
    down: Projection


@dataclass(frozen=True)
class ClampedSwiglu:
    """gate sigmoid(alpha gate) (up + 1), once gate is cut to `limit`, and up to ±`limit`."""

    limit: float
    alpha: float


class Moe(Value):
    """A mixture of experts: sums the `top_k` best, weighted by the router's softmax."""

    x: Value
    router_logits: Value
    experts: Sequence[Expert]
    top_k: int
    renormalize: bool  # The softmax is over the top k alone.
    activation: Literal["silu", "gelu"] | ClampedSwiglu = "silu"
    expert_scales: Tensor | None = None  # Multiplies each expert's weight, after the softmax.


@dataclass(frozen=True)
class ImageAttention:
    """How a decoder's attention treats the tokens of an image. By default, as it treats text."""

    bidirectional: bool = False  # They all see each other, as far as a sliding window allows.
    # M-RoPE: the axis that each frequency turns with. 0 is time, 1 the image's row, 2 its column.
    rope_axes: tuple[int, ...] = ()


@dataclass(frozen=True)
class Graph:
    # The residual stream as it enters each layer, and then as it leaves the last.
    hidden_states: Sequence[Value]
    logits: Value  # Depends on the last hidden state alone.
    context: int  # The most positions that the model was made for.
    # A draft head's feature vector, computed from the target's hidden states as the target runs.
    target_features: Value | None = None
    mtp_head: "Graph | None" = None  # A draft head that the model's own checkpoint may hold.
    images: ImageAttention = ImageAttention()
