"""The ops of an encoder. It shares only `LinearOp` with a decoder.

An op list is run from first to last over all the rows of a pass. An op that has only an `out`
works in place. Ops hold no `Value`, so an op list's `repr` tells it from any other.
"""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from skipstone.graph.encoder.values import PoolingMode, RelativeBias
from skipstone.graph.ops import Buffer, LinearOp
from skipstone.graph.values import Tensor

Activation: TypeAlias = Literal["gelu", "exact_gelu", "tanh", "relu"]


@dataclass(frozen=True)
class InputOp:
    name: str
    out: Buffer


@dataclass(frozen=True)
class LookupOp:
    name: str
    table: Tensor
    out: Buffer
    accumulate: bool = False


@dataclass(frozen=True)
class LayerNormOp:
    weight: Tensor
    bias: Tensor | None
    eps: float
    source: Buffer
    out: Buffer


@dataclass(frozen=True)
class RmsNormOp:
    weight: Tensor
    eps: float
    source: Buffer
    out: Buffer


@dataclass(frozen=True)
class CopyOp:
    source: Buffer
    out: Buffer


@dataclass(frozen=True)
class AddOp:
    source: Buffer
    out: Buffer


@dataclass(frozen=True)
class ActivationOp:
    """An activation by itself. One that follows a linear op is fused into that op instead."""

    function: Activation
    out: Buffer


@dataclass(frozen=True)
class RopeOp:
    """Rotates `heads` heads from `column` on."""

    name: str
    inv_freq: tuple[float, ...]
    axes: tuple[int, ...]
    heads: int
    column: int
    out: Buffer


@dataclass(frozen=True)
class SelfAttentionOp:
    qkv: Buffer  # Starts with the queries.
    key_column: int
    value_column: int
    heads: int
    dim: int
    radius: int | None
    bias: RelativeBias | None
    out: Buffer


@dataclass(frozen=True)
class MergeOp:
    """Like a `PoolOp`, it changes the rows, so no buffer but `out` keeps its contents."""

    rows: int
    mode: Literal["concat", "mean"]
    source: Buffer
    out: Buffer


@dataclass(frozen=True)
class PoolOp:
    modes: tuple[PoolingMode, ...]
    source: Buffer
    out: Buffer


EncoderOp: TypeAlias = (
    InputOp | LookupOp | LayerNormOp | RmsNormOp | LinearOp | CopyOp | AddOp | ActivationOp | RopeOp
    | SelfAttentionOp | MergeOp | PoolOp
)  # fmt: skip
