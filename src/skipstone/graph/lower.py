"""Lowers a graph's equations to a flat list of fused ops, for any back end to compile."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from skipstone.graph import ops
from skipstone.graph import values as g
from skipstone.graph.ops import Buffer, LinearOp, Op
from skipstone.graph.output_rows import keep_output_rows

_Op = TypeVar("_Op", bound=Op)


def lower_model(graph: g.Graph) -> tuple[tuple[Op, ...], LinearOp]:
    """The layers' ops, with a tap for each hidden state, and the LM head."""
    lowering = _Lowering(graph.hidden_states)
    match graph.logits:
        case g.Linear() as linear:
            head = lowering.fuse("store", Buffer("logits", _width(linear)), linear)
        case g.Softcap(g.Linear() as linear, limit):
            head = lowering.fuse("softcap", Buffer("logits", _width(linear)), linear)
            head = replace(head, limit=limit)
        case _:
            raise NotImplementedError("the logits must come from a linear layer")
    return keep_output_rows(lowering.ops), head


def lower_value(value: g.Value) -> tuple[Op, ...]:
    """Ops that compute one value for every row, and end in tap 0."""
    return tuple(_Lowering([value]).ops)


class _Lowering:
    """Pattern-matches each value against the fused ops, and tracks what each buffer holds."""

    def __init__(self, taps: Sequence[g.Value]) -> None:
        self.ops: list[Op] = []
        self._buffers: dict[g.Value, Buffer] = {}
        self._contents: dict[Buffer, g.Value] = {}
        self._kv_layers: dict[tuple[g.Value, g.Value], int] = {}  # By their keys and values.
        self._embeddings = self._inputs = self._recurrent_layers = 0
        for index, value in enumerate(taps):
            self._emit(ops.TapOp(index, self._compute(value)))

    def fuse(self, epilogue: ops.Epilogue, out: Buffer, *parts: g.Linear) -> LinearOp:
        """One op for these projections, which takes in their norm unless that is computed."""
        x = parts[0].x
        if any(part.x is not x for part in parts):
            raise NotImplementedError("fused projections must read the same value")
        norm = x if isinstance(x, g.RmsNorm) and x not in self._buffers else None
        source = self._compute(norm.x if norm else x)
        return LinearOp(source, norm, tuple(part.projection for part in parts), epilogue, out)

    def _emit(self, op: _Op) -> _Op:
        self.ops.append(op)
        return op

    def _compute(self, value: g.Value) -> Buffer:
        if value not in self._buffers:
            self._buffers[value] = out = self._lower(value)
            self._contents[out] = value
        if self._contents[self._buffers[value]] is not value:
            raise NotImplementedError("a value is used after its buffer has been overwritten")
        return self._buffers[value]

    def _lower(self, value: g.Value) -> Buffer:
        emit = self._emit
        match value:
            case g.Embed(table, scale):
                role = f"embedding {self._embeddings}" if self._embeddings else "residual"
                self._embeddings += 1
                return emit(ops.EmbeddingOp(table, scale, Buffer(role, table.shape[1]))).out
            case g.HiddenInput(width):
                self._inputs += 1
                return emit(ops.InputOp(Buffer(f"input {self._inputs}", width))).out
            case g.Concat(parts):
                out, column = Buffer("concat", sum(map(_width, parts))), 0
                for part in parts:  # Each is copied before the next may overwrite it.
                    column += emit(ops.CopyOp(self._compute(part), out, column)).source.width
                return out
            case g.RmsNorm(x):
                source = self._compute(x)
                return emit(ops.NormOp(value, source, Buffer("normed", source.width))).out
            case g.Linear():
                return emit(self.fuse("store", Buffer("linear", _width(value)), value)).out
            case g.Add(x, g.RmsNorm() as update):
                source = self._compute(update.x)
                return emit(ops.NormOp(update, source, self._compute(x), "add")).out
            case g.Add(x, g.Moe() as moe):
                return self._moe(moe, x)
            case g.Moe():
                return self._moe(value)
            case g.Scale(x, factor):
                return emit(ops.ScaleOp(factor, self._compute(x))).out
            case g.Add(x, g.Linear() as update):
                # The update's input first, since computing it may use the buffer that x ends in.
                self._compute(update.x.x if isinstance(update.x, g.RmsNorm) else update.x)
                return emit(self.fuse("add", self._compute(x), update)).out
            case g.Multiply(g.Silu(g.Linear() as gate), g.Linear() as up):
                return emit(self.fuse("gated_silu", Buffer("gated", _width(up)), gate, up)).out
            case g.Multiply(g.Gelu(g.Linear() as gate), g.Linear() as up):
                return emit(self.fuse("gated_gelu", Buffer("gated", _width(up)), gate, up)).out
            case g.Multiply(g.Gelu(g.Linear() as gate), g.Columns(x, column)):
                source = self._compute(x)
                out = emit(self.fuse("gelu", Buffer("activated", _width(gate)), gate)).out
                return emit(ops.MultiplyOp(source, column, out)).out
            case g.Attention():
                return self._attention(value)
            case g.Multiply(g.Attention() as attention, g.Sigmoid(g.Linear() as gate)):
                return self._attention(attention, gate)
            case g.Multiply(x, g.Sigmoid(g.Linear() as gate)):
                out = self._compute(x)
                return emit(ops.GateOp(self._project(gate).out, 0, out)).out
            case g.GatedDelta(
                [g.Linear() as qkv, g.Linear() as z, g.Linear() as b, g.Linear() as a]
            ):
                fused, out = self._project(qkv, z, b, a), Buffer("delta", _width(z))
                columns = (fused.column(1), fused.column(2), fused.column(3))
                emit(ops.GatedDeltaOp(self._recurrent_layers, value, fused.out, columns, out))
                self._recurrent_layers += 1
                return out
        raise NotImplementedError(f"no op computes this {type(value).__name__}")

    def _project(self, *parts: g.Linear, spare: int = 0) -> LinearOp:
        # Aligning up to four projections may leave three gaps.
        width = sum(map(_width, parts)) + spare + 3 * ops.COLUMN_ALIGNMENT
        return self._emit(self.fuse("store", Buffer("qkv", width), *parts))

    def _attention(self, value: g.Attention, *gate: g.Linear) -> Buffer:
        match value.q, value.k:
            case g.Rope(queries, rope), g.Rope(keys, same) if rope == same:
                (q, q_norm), (k, k_norm) = _split_norm(queries), _split_norm(keys)
            case _:
                raise NotImplementedError("Q and K must share a RoPE")
        v = value.v.x if isinstance(value.v, g.UnitNorm) else value.v
        if not isinstance(v, g.Linear):
            raise NotImplementedError("values must come from a linear layer")
        heads, stores = value.heads, (value.k, value.v) not in self._kv_layers
        layer = self._kv_layers.setdefault((value.k, value.v), len(self._kv_layers))

        parts = [*dict.fromkeys((q, k, v) if stores else (q,)), *gate]
        # Values that are the keys' projection, normalized otherwise, get the columns after all.
        apart = stores and v is k
        if apart and not isinstance(value.v, g.UnitNorm):
            raise NotImplementedError("values that share the keys' projection must be normalized")
        qkv = self._project(*parts, spare=_width(v) if apart else 0)
        columns = {part: qkv.column(index) for index, part in enumerate(parts)}
        attention = ops.AttentionOp(
            layer=layer,
            heads=heads,
            rope=rope,
            scale=value.scale or 1 / math.sqrt(heads.dim),
            window=value.window,
            first_position=value.first_position,
            qkv=qkv.out,
            key_column=columns.get(k, 0),
            value_column=qkv.column(len(parts)) if apart else columns.get(v, 0),
            out=Buffer("attention", heads.queries * heads.dim),
            sinks=value.sinks,
            softcap=value.softcap,
        )
        if q_norm:
            self._emit(ops.HeadNormOp(q_norm, qkv.out, 0, heads.queries))
        if stores:
            if isinstance(value.v, g.UnitNorm):  # Before the keys' norm overwrites its source.
                into = attention.value_column
                self._emit(ops.ValueNormOp(value.v.eps, qkv.out, columns[v], into, heads))
            if k_norm:
                self._emit(ops.HeadNormOp(k_norm, qkv.out, columns[k], heads.kv))
            self._emit(ops.StoreKVOp(attention))
        self._emit(attention)
        if gate:
            self._emit(ops.GateOp(qkv.out, columns[gate[0]], attention.out))
        return attention.out

    def _moe(self, moe: g.Moe, residual: g.Value | None = None) -> Buffer:
        match moe.router_logits:
            case g.Linear() as linear:
                logit_scale = 1.0
            case g.Scale(g.Linear() as linear, float() as factor) if factor > 0:
                logit_scale = factor
            case _:
                raise NotImplementedError("the router must be a linear layer")
        experts, routing = moe.experts, (moe.top_k, len(moe.experts))
        router = self.fuse("store", Buffer("router", len(experts)), linear)
        # Quantizing the router would send some tokens to other experts.
        self._emit(replace(router, unquantized=True))
        width, inner_width = experts[0].down.weight.shape
        out = self._compute(residual) if residual else Buffer("experts", width)
        inner = Buffer("expert", inner_width)
        pairs = (g.Linear(moe.x, part) for expert in experts for part in (expert.gate, expert.up))
        gate_up = replace(self.fuse("gated_silu", inner, *pairs), routing=routing)
        match moe.activation:
            case "gelu":
                gate_up = replace(gate_up, epilogue="gated_gelu")
            case g.ClampedSwiglu(limit, alpha):
                gate_up = replace(gate_up, epilogue="gated_clamped", limit=limit, alpha=alpha)
        downs = (LinearOp(inner, None, (e.down,), "store", out, routing=routing) for e in experts)
        op = ops.MoeOp(
            router.out,
            gate_up,
            tuple(downs),
            moe.top_k,
            moe.renormalize,
            out,
            epilogue="add" if residual else "store",
            logit_scale=logit_scale,
            expert_scales=moe.expert_scales,
        )
        return self._emit(op).out


def _split_norm(value: g.Value) -> tuple[g.Linear, g.RmsNorm | None]:
    match value:
        case g.Linear():
            return value, None
        case g.RmsNorm(g.Linear() as linear):
            return linear, value
    raise NotImplementedError("queries and keys must come from a linear layer")


def _width(value: g.Value) -> int:
    match value:
        case g.HiddenInput(width):
            return width
        case g.Embed(table):
            return table.shape[1]
        case g.Linear(_, projection):
            return projection.weight.shape[0]
        case g.RmsNorm(x) | g.Add(_, x):
            return _width(x)
    raise NotImplementedError(f"the width of this {type(value).__name__} is unknown")
