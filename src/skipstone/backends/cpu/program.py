"""Writes a plan, with its packed weights, into the native core's list of ops."""

from collections.abc import Mapping, Sequence
from functools import cache

import skipstone._core as _core
from skipstone.graph.plan import (
    Attend,
    Buffer,
    Copy,
    Feed,
    Gate,
    Lookup,
    Mix,
    Normalize,
    Product,
    Recur,
    Step,
    Tap,
)
from skipstone.graph.values import Frequencies, RmsNorm
from skipstone.quantize.layout import Arrays, Layout, key, strips_of


def build_linear(layout: Layout, arrays: Arrays, product: Product) -> _core.Linear:
    scales, bias, gain = (arrays.get(key(product, part)) for part in ("scales", "bias", "gain"))
    return _core.Linear(
        arrays[key(product, "packed")],
        scales,
        bias,
        gain,
        type=_core.DType[layout.stored(product)],
        inputs=product.source.width,
        norm_eps=product.norm.eps if product.norm else None,
        epilogue=_core.Epilogue[product.epilogue],
    )


def _embed(program: _core.Program, owner: Layout, arrays: Arrays, out: int, scale: float) -> None:
    table, product = owner.plan.embedding, owner.table
    if product is None:
        program.embed(
            arrays[table.name], _core.DType[owner.checkpoint.tensors.dtype(table)], out, scale
        )
        return
    packed, scales, gain = (arrays[name] for name in owner.table_keys)
    (rows, columns), stored = table.shape, _core.DType[owner.stored(product)]
    program.embed_packed(packed, stored, scales[:rows], gain[:columns], out, scale)


def build_program(
    runtime: _core.Runtime,
    kv: _core.KVCache,
    layout: Layout,
    arrays: Arrays,
    observers: Mapping[str, _core.Observer],
    steps: Sequence[Step],
    states: _core.StateCache | None = None,
) -> _core.Program:
    """Each product named in `observers` shows that one the rows of its input."""
    program = _core.Program(runtime, kv)
    remembering = [step for step in layout.plan.steps if isinstance(step, Attend | Recur)]

    @cache
    def buffer(spec: Buffer) -> int:
        # Each of up to four projections starts on a whole strip, which may leave three gaps.
        return program.add_buffer(spec.width + (3 * _core.LANES if spec.role == "qkv" else 0))

    @cache
    def rope(frequencies: Frequencies) -> int:
        return program.add_rope(frequencies.per_position, frequencies.factor)

    def normalize(
        norm: RmsNorm, groups: int, column: int, source: Buffer, out: Buffer, adds: bool = False
    ) -> None:
        gain = arrays[norm.weight.name][: norm.weight.shape[0]]
        program.normalize(gain, norm.eps, groups, column, buffer(source), buffer(out), adds)

    def start_of(product: Product, index: int) -> int:
        return strips_of(product, index)[0] * _core.LANES

    def remembered(step: Step, needed: Buffer) -> None:
        """Once the last layer has stored its state, only the output rows go on."""
        if step is remembering[-1]:
            later = (s for s in steps[steps.index(step) :] if isinstance(s, Product | Normalize))
            sums = {s.out for s in later if s.epilogue == "add"}
            program.keep_outputs([buffer(kept) for kept in (needed, *sums)])

    for step in steps:
        match step:
            case Lookup(table, out):
                owner = layout.lender if table.borrowed and layout.lender else layout
                _embed(program, owner, arrays, buffer(out), step.scale)
            case Feed(out):
                program.feed(buffer(out))
            case Copy(source, out, column):
                program.copy(buffer(source), buffer(out), column)
            case Normalize(source, norm, out):
                groups = source.width // norm.weight.shape[0]
                normalize(norm, groups, 0, source, out, step.epilogue == "add")
            case Product():
                layer = build_linear(layout, arrays, step)
                program.linear(
                    layer, buffer(step.source), buffer(step.out), observers.get(step.name)
                )
            case Mix(scores, gate_up, downs, chosen, renormalize, out):
                stack, *layers = (build_linear(layout, arrays, p) for p in (gate_up, *downs))
                experts = _core.Experts(stack, layers, chosen, renormalize)
                seen = (
                    [observers[p.name] for p in (gate_up, *downs)]
                    if gate_up.name in observers
                    else []
                )
                program.mix(experts, buffer(gate_up.source), buffer(scores), buffer(out), seen)
            case Attend(index, heads, frequencies, qkv, out, (query_norm, key_norm)):
                keys, values = start_of(qkv, 1), start_of(qkv, 2)
                if query_norm:
                    normalize(query_norm, heads.queries, 0, qkv.out, qkv.out)
                if key_norm:
                    normalize(key_norm, heads.kv, keys, qkv.out, qkv.out)
                attention = _core.Attention(
                    index, heads.queries, step.scale, keys, values, step.window, step.first
                )
                program.store_kv(attention, rope(frequencies), buffer(qkv.out))
                remembered(step, qkv.out)
                program.attend(attention, rope(frequencies), buffer(qkv.out), buffer(out))
            case Gate(gates, out):
                program.gate(buffer(gates.out), start_of(gates, -1), buffer(out))
            case Recur(index, delta, inputs, out):
                assert states
                z, b, a = (start_of(inputs, part) for part in (1, 2, 3))
                vectors = [arrays[tensor.name][: tensor.size] for tensor in delta.tensors]
                keys = delta.heads.keys
                recurrent = _core.DeltaLayer(states, index, keys, z, b, a, delta.eps, *vectors)
                program.recur(recurrent, buffer(inputs.out), buffer(out))
                remembered(step, out)
            case Tap(index, source):
                program.tap(index, buffer(source))
    return program
