"""Lowers an encoder's equations to a flat list of fused ops, for any back end to compile.

Each value is matched to a step: the values that it reads, and the ops that compute it from them.
A step that is the last to read a value may overwrite it, so all layers share a few buffers.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import count
from typing import NamedTuple

from skipstone.graph import values as g
from skipstone.graph.encoder import ops
from skipstone.graph.encoder import values as e
from skipstone.graph.ops import Buffer, Epilogue, LinearOp

_ACTIVATIONS: dict[type[g.Value], ops.Activation] = {
    g.Gelu: "gelu",
    e.ExactGelu: "exact_gelu",
    e.Tanh: "tanh",
    e.Relu: "relu",
}
_GATES: dict[type[g.Value], Epilogue] = {
    g.Silu: "gated_silu",
    g.Gelu: "gated_gelu",
    e.ExactGelu: "gated_exact_gelu",
}


class _Step(NamedTuple):
    inputs: tuple[g.Value, ...]
    emit: Callable[..., Buffer]  # Takes the inputs' buffers, and gives the value's.


def lower_encoder(value: g.Value) -> list[ops.EncoderOp]:
    """The last op's `out` holds the value."""
    return _Lowering(value).ops


class _Lowering:
    def __init__(self, output: g.Value) -> None:
        self.ops: list[ops.EncoderOp] = []
        self._reads: Counter[Buffer] = Counter()  # How often its contents are still to be read.
        steps = self._steps_in_order(output)
        buffers: dict[g.Value, Buffer] = {}
        readers = Counter(x for step in steps.values() for x in step.inputs)
        for value, step in steps.items():
            sources = [buffers[x] for x in step.inputs]
            buffers[value] = out = step.emit(*sources)
            self._reads.subtract(sources)
            if isinstance(value, e.Merge | e.Pool) and self._reads.total():
                raise NotImplementedError("a value is used after the rows have changed")
            self._reads[out] = readers[value]

    def _steps_in_order(self, output: g.Value) -> dict[g.Value, _Step]:
        """A topological sort. It does not recurse, since a deep model would exhaust the stack."""
        steps: dict[g.Value, _Step] = {}
        pending = [output]
        while pending:
            step = self._match(pending[-1])
            if missing := [x for x in step.inputs if x not in steps]:
                pending.append(missing[0])
            else:
                steps[pending.pop()] = step
        return steps

    def _match(self, value: g.Value) -> _Step:
        emit, new = self._emit, self._new
        match value:
            case e.Input(name, width):
                return _Step((), lambda: emit(ops.InputOp(name, new("hidden", width))))
            case e.Lookup(name, table):
                width = table.shape[1]
                return _Step((), lambda: emit(ops.LookupOp(name, table, new("hidden", width))))
            case g.Add(x, e.Lookup(name, table)):
                return _Step((x,), lambda x: emit(ops.LookupOp(name, table, self._own(x), True)))
            case g.Add(x, g.Linear() as update) if update.x is not x:
                return _Step((x, update.x), partial(self._add_linear, update))
            case g.Add(left, right):
                return _Step((left, right), lambda x, y: emit(ops.AddOp(y, self._own(x))))
            case e.LayerNorm(x, weight, bias, eps):
                return _Step((x,), partial(self._norm, partial(ops.LayerNormOp, weight, bias, eps)))
            case g.RmsNorm(x, weight, eps):
                return _Step((x,), partial(self._norm, partial(ops.RmsNormOp, weight, eps)))
            case g.Linear(x):
                return _Step((x,), partial(self._linear, "store", "hidden", [value]))
            case g.Gelu(x) | e.ExactGelu(x) | e.Tanh(x) | e.Relu(x):
                function = _ACTIVATIONS[type(value)]
                if isinstance(x, g.Linear):
                    return _Step((x.x,), partial(self._linear, function, "inner", [x]))
                return _Step((x,), lambda x: emit(ops.ActivationOp(function, self._own(x))))
            case g.Multiply(
                g.Silu(gate) | g.Gelu(gate) | e.ExactGelu(gate) as activated, g.Linear() as up
            ) if isinstance(gate, g.Linear) and gate.x is up.x:
                epilogue = _GATES[type(activated)]
                return _Step((up.x,), partial(self._linear, epilogue, "inner", [gate, up]))
            case e.SelfAttention():
                return _Step((_qkv(value)[0].x,), partial(self._attention, value))
            case e.Merge(x, rows, mode):
                factor = rows if mode == "concat" else 1
                return _Step((x,), partial(self._shorten, partial(ops.MergeOp, rows, mode), factor))
            case e.Pool(x, modes):
                return _Step((x,), partial(self._shorten, partial(ops.PoolOp, modes), len(modes)))
        raise NotImplementedError(f"no op computes this {type(value).__name__}")

    def _emit(self, op: ops.EncoderOp) -> Buffer:
        self.ops.append(op)
        return op.out

    def _new(self, role: str, width: int) -> Buffer:
        """Roles share no buffer, so that a back end can keep a short-lived one in the cache."""
        candidates = (Buffer(f"{role} {index}", width) for index in count())
        return next(buffer for buffer in candidates if not self._reads[buffer])

    def _own(self, source: Buffer) -> Buffer:
        """A buffer with the same contents, which this step may overwrite."""
        if self._reads[source] == 1:
            return source
        return self._emit(ops.CopyOp(source, self._new("hidden", source.width)))

    def _norm(self, make: Callable[[Buffer, Buffer], ops.EncoderOp], source: Buffer) -> Buffer:
        out = source if self._reads[source] == 1 else self._new("normed", source.width)
        return self._emit(make(source, out))

    def _linear(
        self, epilogue: Epilogue, role: str, parts: list[g.Linear], source: Buffer
    ) -> Buffer:
        out = self._new(role, parts[0].projection.weight.shape[0])
        return self._emit(_fuse(epilogue, parts, source, out))

    def _add_linear(self, update: g.Linear, residual: Buffer, source: Buffer) -> Buffer:
        return self._emit(_fuse("add", [update], source, self._own(residual)))

    def _attention(self, value: e.SelfAttention, source: Buffer) -> Buffer:
        heads, dim = value.heads, value.dim
        fused = _fuse("store", _qkv(value), source, source)
        qkv = self._emit(replace(fused, out=self._new("qkv", fused.column(3))))
        for part, column in (value.q, 0), (value.k, fused.column(1)):
            if isinstance(part, e.AxialRope):
                self._emit(ops.RopeOp(part.name, part.inv_freq, part.axes, heads, column, qkv))
        columns, out = (fused.column(1), fused.column(2)), self._new("attended", heads * dim)
        return self._emit(
            ops.SelfAttentionOp(qkv, *columns, heads, dim, value.radius, value.bias, out)
        )

    def _shorten(
        self, make: Callable[[Buffer, Buffer], ops.EncoderOp], factor: int, source: Buffer
    ) -> Buffer:
        return self._emit(make(source, self._new("shortened", factor * source.width)))


def _fuse(epilogue: Epilogue, parts: list[g.Linear], source: Buffer, out: Buffer) -> LinearOp:
    return LinearOp(source, None, tuple(part.projection for part in parts), epilogue, out)


def _qkv(attention: e.SelfAttention) -> list[g.Linear]:
    q, k = (x.x if isinstance(x, e.AxialRope) else x for x in (attention.q, attention.k))
    parts = [part for part in (q, k, attention.v) if isinstance(part, g.Linear)]
    if len(parts) < 3 or any(part.x is not parts[0].x for part in parts):
        raise NotImplementedError("queries, keys and values must be projections of one value")
    return parts
