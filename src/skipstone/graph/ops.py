"""The ops that a back end compiles: frozen values with named weights and buffers.

An op list is run from first to last on every forward pass, over the rows of the whole batch.

A stored prefix cache is keyed by the ops' fields, less the keyword-only ones that have their
defaults. So make a new field keyword-only.
"""

from dataclasses import KW_ONLY, dataclass
from typing import Literal, TypeAlias

from skipstone.graph import values as g

# Each projection of a fused linear op starts at a multiple of this many columns of its output.
COLUMN_ALIGNMENT = 16

Epilogue: TypeAlias = Literal[
    "store", "add", "gelu", "exact_gelu", "tanh", "relu", "softcap",
    "gated_silu", "gated_gelu", "gated_exact_gelu", "gated_clamped",
]  # fmt: skip


@dataclass(frozen=True)
class Buffer:
    """Float32 activations, [rows, width]. Equal values are one buffer, which all layers reuse."""

    role: str
    width: int


@dataclass(frozen=True)
class EmbeddingOp:
    table: g.Tensor
    scale: float
    out: Buffer


@dataclass(frozen=True)
class InputOp:
    """Fills `out` with the next of the arrays that the caller passes."""

    out: Buffer


@dataclass(frozen=True)
class CopyOp:
    source: Buffer
    out: Buffer
    column: int  # Of `out`.


@dataclass(frozen=True)
class NormOp:
    """An RMSNorm that is not fused into a linear op."""

    norm: g.RmsNorm
    source: Buffer
    out: Buffer
    epilogue: Literal["store", "add"] = "store"


@dataclass(frozen=True)
class HeadNormOp:
    """QK-norm: normalizes each of `heads` heads from `column` on, in place."""

    norm: g.RmsNorm
    qkv: Buffer
    column: int
    heads: int


@dataclass(frozen=True)
class ValueNormOp:
    """Normalizes each KV head from `source_column` on, without a weight, into those of `column`."""

    eps: float
    qkv: Buffer
    source_column: int
    column: int
    heads: g.Heads


@dataclass(frozen=True)
class LinearOp:
    """Projections that read one input, fused with the norm before them and with an epilogue."""

    source: Buffer
    norm: g.RmsNorm | None
    projections: tuple[g.Projection, ...]  # With a gated epilogue, pairs of gate and up.
    epilogue: Epilogue
    out: Buffer
    unquantized: bool = False  # Its weights stay in floats, whatever the format.
    routing: tuple[int, int] | None = None  # For experts: top_k, and the number of experts.
    _: KW_ONLY
    limit: float = 0.0  # For the epilogues softcap and gated_clamped.
    alpha: float = 0.0  # For gated_clamped.

    @property
    def name(self) -> str:
        return self.projections[0].weight.name

    @property
    def from_target(self) -> bool:
        return self.projections[0].weight.from_target

    @property
    def gated(self) -> bool:
        return self.epilogue.startswith("gated")

    @property
    def num_weights(self) -> int:
        return sum(projection.weight.size for projection in self.projections)

    @property
    def multiply_adds(self) -> int:
        """For one token."""
        return self.per_token(self.num_weights)

    def per_token(self, amount: int) -> int:
        """How much of the op's bytes or work an average token uses: all, unless it is routed."""
        top_k, experts = self.routing or (1, 1)
        return amount * top_k // experts

    def column(self, index: int) -> int:
        """Where the `index`th projection starts in `out`, if the epilogue is not gated."""
        widths = (projection.weight.shape[0] for projection in self.projections[:index])
        return sum(-(-width // COLUMN_ALIGNMENT) for width in widths) * COLUMN_ALIGNMENT


@dataclass(frozen=True)
class MoeOp:
    """A mixture of experts. Its linear ops run only as part of it."""

    router_logits: Buffer
    gate_up: LinearOp  # Of all the experts, so that each token is quantized only once.
    downs: tuple[LinearOp, ...]
    top_k: int
    renormalize: bool
    out: Buffer
    _: KW_ONLY
    epilogue: Literal["store", "add"] = "add"
    logit_scale: float = 1.0
    expert_scales: g.Tensor | None = None


@dataclass(frozen=True)
class AttentionOp:
    """Applies RoPE to the queries, which start `qkv`, and attends over the paged KV cache."""

    layer: int  # Counts the layers that store KV. One that shares another's has no `StoreKVOp`.
    heads: g.Heads
    rope: g.RopeFrequencies
    scale: float
    window: int
    first_position: int
    qkv: Buffer
    key_column: int
    value_column: int
    out: Buffer
    _: KW_ONLY
    sinks: g.Tensor | None = None
    softcap: float = 0.0


@dataclass(frozen=True)
class StoreKVOp:
    """Applies RoPE to a layer's keys, and writes them and the values to the KV cache."""

    attention: AttentionOp


@dataclass(frozen=True)
class GateOp:
    """Multiplies `out` by the sigmoid of `source` from `column` on."""

    source: Buffer
    column: int
    out: Buffer


@dataclass(frozen=True)
class MultiplyOp:
    """Multiplies `out` by `source` from `column` on."""

    source: Buffer
    column: int
    out: Buffer


@dataclass(frozen=True)
class ScaleOp:
    factor: float | g.Tensor
    out: Buffer


@dataclass(frozen=True)
class GatedDeltaOp:
    layer: int  # Counts recurrent layers only.
    delta: g.GatedDelta
    source: Buffer  # Starts with qkv.
    columns: tuple[int, int, int]  # Of z, b and a.
    out: Buffer


@dataclass(frozen=True)
class KeepOutputRowsOp:
    """Drops the rows that need no logits. Later ops may read only these of the earlier buffers."""

    buffers: tuple[Buffer, ...]


@dataclass(frozen=True)
class TapOp:
    """A hidden state that the caller may ask for by `id`."""

    id: int
    source: Buffer


Op: TypeAlias = (
    EmbeddingOp | InputOp | CopyOp | NormOp | HeadNormOp | ValueNormOp | LinearOp | MoeOp
    | StoreKVOp | AttentionOp | GateOp | MultiplyOp | ScaleOp | GatedDeltaOp | KeepOutputRowsOp
    | TapOp
)  # fmt: skip
