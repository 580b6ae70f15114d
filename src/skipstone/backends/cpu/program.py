"""Compiles a list of ops, with their packed weights, into a program of the C++ core."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, assert_never

from numpy.typing import NDArray

import skipstone._core as _core
from skipstone.backends.draft_plan import DrafterPlan
from skipstone.graph import ops
from skipstone.graph.values import RopeFrequencies, Tensor
from skipstone.quantize.cache import PackedFile
from skipstone.quantize.layout import Arrays, Layout, part_name


@dataclass(frozen=True)
class CpuModel:
    """A layout and its packed arrays: what the ops of one model or drafter are compiled with."""

    layout: Layout
    arrays: Arrays = field(default_factory=dict)  # Empty until the weights are loaded.
    # For calibration, by the name of a linear op: is shown each row of that op's input.
    observers: Mapping[str, _core.Observer] = field(default_factory=dict)
    # For a drafter. Its target holds the tensors that are marked `from_target`.
    draft: DrafterPlan | None = None
    target: "CpuModel | None" = None
    file: PackedFile | None = None  # What `arrays` are mapped from, except during calibration.

    def vector(self, tensor: Tensor) -> NDArray[Any]:
        return self.arrays[tensor.name][: tensor.size]

    def linear(self, op: ops.LinearOp) -> _core.Linear:
        scales, bias, gain = (self.arrays.get(part_name(op, p)) for p in ("scales", "bias", "gain"))
        return _core.Linear(
            self.arrays[part_name(op, "packed")],
            scales,
            bias,
            gain,
            type=_core.DType[self.layout.weight_type(op)],
            inputs=op.source.width,
            norm_eps=op.norm.eps if op.norm else None,
            epilogue=_core.Epilogue[op.epilogue],
        )

    def head(self) -> _core.Linear:
        op = self.layout.plan.head
        return self.target.head() if self.target and op.from_target else self.linear(op)


def compile_ops(
    listed: Sequence[ops.Op],
    model: CpuModel,
    runtime: _core.Runtime,
    kv: _core.KVCache,
    states: _core.StateCache | None = None,
) -> _core.Program:
    program = _core.Program(runtime, kv)

    @cache
    def buffer(spec: ops.Buffer) -> int:
        return program.add_buffer(spec.width)

    @cache
    def rope(frequencies: RopeFrequencies) -> int:
        return program.add_rope(frequencies.inv_freq, frequencies.factor)

    def attention(op: ops.AttentionOp) -> tuple[_core.Attention, int, int]:
        columns, mask = (op.key_column, op.value_column), (op.window, op.first_position)
        layer = _core.Attention(op.layer, op.heads.queries, op.scale, *columns, *mask)
        return layer, rope(op.rope), buffer(op.qkv)

    for op in listed:
        match op:
            case ops.EmbeddingOp(table, scale, out):
                owner = model.target if model.target and table.from_target else model
                _compile_embedding(program, owner, buffer(out), scale)
            case ops.InputOp(out):
                program.input(buffer(out))
            case ops.CopyOp(source, out, column):
                program.copy(buffer(source), buffer(out), column)
            case ops.NormOp(norm, source, out, epilogue):
                gain, groups = model.vector(norm.weight), source.width // norm.weight.size
                adds = epilogue == "add"
                program.rms_norm(gain, norm.eps, groups, 0, buffer(source), buffer(out), adds)
            case ops.HeadNormOp(norm, qkv, column, heads):
                gain = model.vector(norm.weight)
                program.rms_norm(gain, norm.eps, heads, column, buffer(qkv), buffer(qkv))
            case ops.LinearOp(source=source, out=out):
                observer = model.observers.get(op.name)
                program.linear(model.linear(op), buffer(source), buffer(out), observer)
            case ops.MoeOp(router, gate_up, downs, top_k, renormalize, out):
                stack, *layers = map(model.linear, linears := (gate_up, *downs))
                experts = _core.Moe(stack, layers, top_k, renormalize)
                seen = [model.observers[p.name] for p in linears if p.name in model.observers]
                program.moe(experts, buffer(gate_up.source), buffer(router), buffer(out), seen)
            case ops.StoreKVOp():
                program.store_kv(*attention(op.attention))
            case ops.AttentionOp():
                program.attend(*attention(op), buffer(op.out))
            case ops.GateOp(source, column, out):
                program.sigmoid_gate(buffer(source), column, buffer(out))
            case ops.GatedDeltaOp(index, delta, source, columns, out):
                assert states
                keys, weights = delta.heads.keys, map(model.vector, delta.tensors)
                layer = _core.GatedDeltaLayer(states, index, keys, *columns, delta.eps, *weights)
                program.gated_delta(layer, buffer(source), buffer(out))
            case ops.KeepOutputRowsOp(buffers):
                program.select_output_rows(list(map(buffer, buffers)))
            case ops.TapOp(index, source):
                program.tap(index, buffer(source))
            case _:
                assert_never(op)
    return program


def _compile_embedding(program: _core.Program, model: CpuModel, out: int, scale: float) -> None:
    layout, table = model.layout, model.layout.plan.embedding
    if (op := layout.embedding) is None:
        dtype = _core.DType[layout.checkpoint.tensors.dtype(table)]
        program.embed(model.arrays[table.name], dtype, out, scale)
        return
    parts = ("packed", "scales", "table_gain")
    packed, scales, gain = (model.arrays[part_name(op, part)] for part in parts)
    (rows, columns), dtype = table.shape, _core.DType[layout.weight_type(op)]
    program.embed_packed(packed, dtype, scales[:rows], gain[:columns], out, scale)
