"""A lowered encoder: its ops, and the weights that they need."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from skipstone.graph.encoder import ops
from skipstone.graph.encoder.lower import lower_encoder
from skipstone.graph.ops import LinearOp
from skipstone.graph.values import Tensor, Value


@dataclass(frozen=True)
class EncoderPlan:
    """The order of `linears`, `vectors` and `lookup_tables` is that of the arrays in a file."""

    ops: tuple[ops.EncoderOp, ...]  # The last one's `out` is the encoder's value.

    @property
    def width(self) -> int:
        return self.ops[-1].out.width

    @property
    def linears(self) -> list[LinearOp]:
        return [op for op in self.ops if isinstance(op, LinearOp)]

    @property
    def lookup_tables(self) -> list[Tensor]:
        return list(dict.fromkeys(op.table for op in self.ops if isinstance(op, ops.LookupOp)))

    @property
    def vectors(self) -> list[Tensor]:
        """The small tensors that belong to no linear op."""
        found: list[Tensor | None] = []
        for op in self.ops:
            match op:
                case ops.LayerNormOp(weight, bias):
                    found += weight, bias
                case ops.RmsNormOp(weight):
                    found.append(weight)
                case ops.SelfAttentionOp(bias=relative) if relative:
                    found.append(relative.table)
        return list(dict.fromkeys(filter(None, found)))

    @property
    def multiply_adds(self) -> int:
        """For each row of the input, less attention's and those after pooling."""
        total, merged = 0, 1
        for op in self.ops:
            if isinstance(op, ops.PoolOp):
                break
            if isinstance(op, ops.MergeOp):
                merged *= op.rows
            elif isinstance(op, LinearOp):
                total += op.multiply_adds // merged
        return total

    def tensors(self) -> Iterator[Tensor]:
        """Everything that the checkpoint must hold."""
        yield from self.lookup_tables
        yield from self.vectors
        for projection in (each for op in self.linears for each in op.projections):
            yield from filter(None, (projection.weight, projection.bias))


def make_encoder_plan(value: Value, keep_float: Collection[str] = ()) -> EncoderPlan:
    """Linear ops stay in floats if `keep_float` names one of their weights, or after pooling.

    There they run once for each sequence, and no later layer averages out their errors.
    """
    listed, pooled = [], False
    for op in lower_encoder(value):
        pooled = pooled or isinstance(op, ops.PoolOp)
        if isinstance(op, LinearOp):
            named = any(each.weight.source.name in keep_float for each in op.projections)
            op = replace(op, unquantized=pooled or named)
        listed.append(op)
    return EncoderPlan(tuple(listed))
