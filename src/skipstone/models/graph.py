"""The terms in which an architecture is written: values, and the equations between them.

A graph says nothing of threads, pages or weight formats. Values compare by identity.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from skipstone.models.rope import Frequencies


@dataclass(frozen=True)
class Tensor:
    """A tensor of the checkpoint, and the shape that it must have."""

    name: str
    shape: tuple[int, ...]
    borrowed: bool = False  # It is the target's, and the checkpoint is a drafter's.


@dataclass(frozen=True)
class Projection:
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None


@dataclass(frozen=True)
class Heads:
    queries: int
    kv: int
    dim: int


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


@dataclass(frozen=True)
class Graph:
    # The residual stream as it enters each layer, and then as it leaves the last.
    states: Sequence[Value]
    logits: Value  # Depends on the last state alone.
    context: int  # The most positions that the model was made for.
    # A drafter's digest of its target's states, computed apart from the rest as the target runs.
    intake: Value | None = None
