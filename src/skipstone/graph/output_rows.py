"""Finds the point in an op list from which only the rows that need logits matter."""

from collections.abc import Sequence
from typing import assert_never

from skipstone.graph import ops
from skipstone.graph.ops import Buffer, Op


def keep_output_rows(listed: Sequence[Op]) -> tuple[Op, ...]:
    """Drops the other rows once the last KV or recurrent state is stored.

    That is within the last layer, or before all the layers that share an earlier one's KV.
    """
    for index, op in reversed(list(enumerate(listed, 1))):
        if isinstance(op, ops.StoreKVOp | ops.GatedDeltaOp):
            later = listed[index:]
            return (*listed[:index], ops.KeepOutputRowsOp(_live_buffers(later)), *later)
    return tuple(listed)


def _live_buffers(listed: Sequence[Op]) -> tuple[Buffer, ...]:
    """Those that the ops read before they overwrite them."""
    live: dict[Buffer, bool] = {}
    for op in listed:
        for buffer in _reads(op):
            live.setdefault(buffer, True)
        if out := getattr(op, "out", None):
            live.setdefault(out, False)
    return tuple(buffer for buffer, is_live in live.items() if is_live)


def _reads(op: Op) -> tuple[Buffer, ...]:
    match op:
        case ops.EmbeddingOp() | ops.InputOp() | ops.KeepOutputRowsOp():
            return ()
        case ops.NormOp() | ops.LinearOp():
            return (op.source, op.out) if op.epilogue == "add" else (op.source,)
        case ops.MoeOp():
            sources = (op.gate_up.source, op.router_logits)
            return (*sources, op.out) if op.epilogue == "add" else sources
        case ops.CopyOp() | ops.GateOp() | ops.MultiplyOp():
            return op.source, op.out
        case ops.HeadNormOp() | ops.ValueNormOp() | ops.AttentionOp():
            return (op.qkv,)
        case ops.StoreKVOp():
            return (op.attention.qkv,)
        case ops.ScaleOp():
            return (op.out,)
        case ops.GatedDeltaOp() | ops.TapOp():
            return (op.source,)
    assert_never(op)
