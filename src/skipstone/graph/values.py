"""The terms in which an architecture is written: values, and the equations between them.

A graph says nothing of threads, pages or weight formats. Values compare by identity.
"""

import math
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise


@dataclass(frozen=True)
class View:
    """How a tensor is made from a stored one: take the rows, then add."""

    name: str
    shape: tuple[int, ...]
    rows: Sequence[int] | None = None
    offset: float = 0.0


@dataclass(frozen=True)
class Tensor:
    """A tensor of the checkpoint or a view of one, and the shape that it must have.

    `Checkpoint.read` gives its values. A view has a name of its own, which is no checkpoint's.
    """

    name: str
    shape: tuple[int, ...]
    borrowed: bool = False  # It is the target's, and the checkpoint is a drafter's.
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
        return self._viewed(label, (len(taken), *self.shape[1:]), replace(self.source, rows=taken))

    def plus(self, offset: float) -> "Tensor":
        """Summed in float32."""
        view = replace(self.source, offset=self.source.offset + offset)
        return self._viewed(f"{offset:+g}", self.shape, view) if offset else self

    def _viewed(self, label: str, shape: tuple[int, ...], view: View) -> "Tensor":
        return replace(self, name=self.name + label, shape=shape, view=view)


@dataclass(frozen=True)
class Projection:
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None

    def take(self, outputs: Sequence[int]) -> "Projection":
        return Projection(self.weight.take(outputs), self.bias and self.bias.take(outputs))

    def split(self, *widths: int) -> list["Projection"]:
        """The projections that a checkpoint stores as one, each after the other."""
        ends = [sum(widths[:count]) for count in range(len(widths) + 1)]
        return [self.take(range(*bounds)) for bounds in pairwise(ends)]


@dataclass(frozen=True)
class Heads:
    queries: int
    kv: int
    dim: int


@dataclass(frozen=True)
class Frequencies:
    per_position: tuple[float, ...]  # In radians, one for each pair of dimensions.
    factor: float  # Multiplies the turned queries and keys.
    context: int  # The most positions that they are meant for.


class Value:
    """A vector for each token."""

    def __add__(self, other: "Value") -> "Value":
        return Add(self, other)

    def __mul__(self, other: "Value") -> "Value":
        return Multiply(self, other)


@dataclass(eq=False, repr=False)
class Add(Value):
    left: Value
    right: Value


@dataclass(eq=False, repr=False)
class Multiply(Value):
    left: Value
    right: Value


@dataclass(eq=False, repr=False)
class Embed(Value):
    table: Tensor
    scale: float = 1.0


@dataclass(eq=False, repr=False)
class Input(Value):
    """Rows that the caller supplies. It gives them in the order in which they are first used."""

    width: int


@dataclass(eq=False, repr=False)
class Join(Value):
    """Values side by side."""

    parts: Sequence[Value]


@dataclass(eq=False, repr=False)
class RmsNorm(Value):
    """Norms each run of as many columns as `weight` has: the whole vector, or a head."""

    x: Value
    weight: Tensor
    eps: float


@dataclass(eq=False, repr=False)
class Linear(Value):
    x: Value
    projection: Projection


@dataclass(eq=False, repr=False)
class Silu(Value):
    x: Value


@dataclass(eq=False, repr=False)
class Gelu(Value):
    """In its tanh form."""

    x: Value


@dataclass(eq=False, repr=False)
class Sigmoid(Value):
    x: Value


@dataclass(eq=False, repr=False)
class Rope(Value):
    """Turns dimension i of each head with dimension i + n, by the position times frequency i."""

    x: Value
    frequencies: Frequencies


@dataclass(eq=False, repr=False)
class Attention(Value):
    """Causal softmax attention, in which groups of query heads share a KV head."""

    q: Value
    k: Value
    v: Value
    heads: Heads
    window: int = 0  # The most positions that one sees, itself included. 0 is no limit.
    first: int = 0  # Positions before this are empty.
    scale: float | None = None  # Of the scores, if it is not 1 / sqrt(dim).


@dataclass(frozen=True)
class DeltaHeads:
    keys: int
    values: int  # Each key head serves a run of value heads.
    key_dim: int
    value_dim: int
    taps: int  # Of the convolution.


@dataclass(eq=False, repr=False)
class GatedDelta(Value):
    """A recurrent layer, in which each value head has a matrix S. For each token:

    q, k, v = SiLU(causal convolution of qkv), with q and k of the lengths key_dim^-1/2 and 1
    S *= exp(-exp(log_rate) softplus(a + step_bias))
    S += sigmoid(b) k (v - S^T k)^T
    y = RmsNorm(S^T q) SiLU(z)
    """

    inputs: Sequence[Value]  # qkv, z, b and a.
    heads: DeltaHeads
    filters: Tensor
    log_rates: Tensor
    step_biases: Tensor
    gain: Tensor
    eps: float

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.filters, self.log_rates, self.step_biases, self.gain


@dataclass(frozen=True)
class Expert:
    """Wdown (SiLU(Wgate x) * Wup x)"""

    gate: Projection
    up: Projection
    down: Projection


@dataclass(eq=False, repr=False)
class Mixture(Value):
    """Sums the `chosen` experts that score highest, each weighed by the softmax of the scores."""

    x: Value
    scores: Value
    experts: Sequence[Expert]
    chosen: int
    renormalize: bool  # The softmax is over the chosen experts alone.


@dataclass(frozen=True)
class Graph:
    # The residual stream as it enters each layer, and then as it leaves the last.
    states: Sequence[Value]
    logits: Value  # Depends on the last state alone.
    context: int  # The most positions that the model was made for.
    # A drafter's digest of its target's states, computed apart from the rest as the target runs.
    intake: Value | None = None
    drafter: "Graph | None" = None  # A head that the model's own checkpoint may ship.
