"""A lowered model: its ops, and the weights that they need."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import dropwhile

from skipstone.graph import ops
from skipstone.graph.lower import lower_model, lower_value
from skipstone.graph.values import Graph, ImageAttention, Tensor
from skipstone.types import KVCacheDtype


@dataclass(frozen=True)
class Plan:
    """The order of `linears` and `vectors` is the order of the arrays in stored files."""

    layer_ops: tuple[ops.Op, ...]  # The last is the tap that the LM head reads.
    head: ops.LinearOp
    context: int
    feature_ops: tuple[ops.Op, ...]  # For a draft head: computes `Graph.target_features`, as tap 0.
    kv_cache_dtype: KVCacheDtype
    images: ImageAttention

    @property
    def output(self) -> ops.TapOp:
        tap = self.layer_ops[-1]
        assert isinstance(tap, ops.TapOp)
        return tap

    @property
    def embedding(self) -> Tensor:
        return next(op.table for op in self.layer_ops if isinstance(op, ops.EmbeddingOp))

    @property
    def lookup_tables(self) -> list[Tensor]:
        """Any other tables in which tokens are looked up, such as per-layer embeddings."""
        tables = dict.fromkeys(op.table for op in self.layer_ops if isinstance(op, ops.EmbeddingOp))
        return list(tables)[1:]

    @property
    def output_row_taps(self) -> frozenset[int]:
        """The ids of the taps that come after the rows that need no logits are dropped."""
        later = dropwhile(lambda op: not isinstance(op, ops.KeepOutputRowsOp), self.layer_ops)
        return frozenset(op.id for op in later if isinstance(op, ops.TapOp))

    @property
    def attention_ops(self) -> list[ops.AttentionOp]:
        return [op for op in self.layer_ops if isinstance(op, ops.AttentionOp)]

    @property
    def recurrent_ops(self) -> list[ops.GatedDeltaOp]:
        return [op for op in self.layer_ops if isinstance(op, ops.GatedDeltaOp)]

    @property
    def linears(self) -> list[ops.LinearOp]:
        """The linear ops whose weights are in the model's own checkpoint. The LM head is last."""
        linears = []
        for op in (*self.feature_ops, *self.layer_ops, self.head):
            if isinstance(op, ops.LinearOp) and not op.from_target:
                linears.append(op)
            elif isinstance(op, ops.MoeOp):
                linears += (op.gate_up, *op.downs)
        return linears

    @property
    def multiply_adds(self) -> int:
        return sum(op.multiply_adds for op in self.linears)

    @property
    def vectors(self) -> list[Tensor]:
        """The small tensors that belong to no linear op."""
        listed = (*self.feature_ops, *self.layer_ops)
        factors = (op.factor for op in listed if isinstance(op, ops.ScaleOp))
        return [
            *(op.norm.weight for op in listed if isinstance(op, ops.NormOp)),
            *(op.norm.weight for op in listed if isinstance(op, ops.HeadNormOp)),
            *(tensor for op in self.recurrent_ops for tensor in op.delta.tensors),
            *(op.sinks for op in self.attention_ops if op.sinks),
            *(op.expert_scales for op in listed if isinstance(op, ops.MoeOp) and op.expert_scales),
            *(factor for factor in factors if isinstance(factor, Tensor)),
        ]

    def tensors(self) -> Iterator[Tensor]:
        """Everything that the checkpoint must hold."""
        if not self.embedding.from_target:
            yield self.embedding
        yield from self.lookup_tables
        yield from self.vectors
        for op in self.linears:
            if op.norm:
                yield op.norm.weight
            for projection in op.projections:
                yield from filter(None, (projection.weight, projection.bias))


def make_plan(graph: Graph, kv_cache_dtype: KVCacheDtype = "auto") -> Plan:
    feature_ops = lower_value(graph.target_features) if graph.target_features else ()
    return Plan(*lower_model(graph), graph.context, feature_ops, kv_cache_dtype, graph.images)
