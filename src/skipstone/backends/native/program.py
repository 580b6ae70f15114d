"""Writes a plan, with its packed weights, into the native core's list of ops."""

import math
from collections.abc import Mapping
from functools import cache

import skipstone._core as _core
from skipstone.models.plan import Attend, Buffer, Lookup, Product, Tap
from skipstone.models.rope import Frequencies
from skipstone.quantize.layout import Arrays, Layout, key, strips_of
from skipstone.quantize.smooth import Doubles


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


def build_program(
    runtime: _core.Runtime,
    kv: _core.KVCache,
    layout: Layout,
    arrays: Arrays,
    powers: Mapping[str, Doubles],
) -> _core.Program:
    """Each product named in `powers` adds to it the power of each channel of its input."""
    program, plan = _core.Program(runtime, kv), layout.plan
    last_attend = plan.attends[-1]

    @cache
    def buffer(spec: Buffer) -> int:
        # Q, K and V each start on a whole strip, which may leave two gaps.
        return program.add_buffer(spec.width + (2 * _core.LANES if spec.role == "qkv" else 0))

    @cache
    def rope(frequencies: Frequencies) -> int:
        return program.add_rope(frequencies.per_position, frequencies.factor)

    for step in plan.steps:
        match step:
            case Lookup(table, out):
                dtype = _core.DType[layout.checkpoint.dtype(table.name)]
                program.embed(arrays[table.name], dtype, buffer(out))
            case Product():
                layer = build_linear(layout, arrays, step)
                program.linear(layer, buffer(step.source), buffer(step.out), powers.get(step.name))
            case Attend(index, heads, frequencies, qkv, out):
                keys, values = (strips_of(qkv, part)[0] * _core.LANES for part in (1, 2))
                scale = 1 / math.sqrt(heads.dim)
                attention = _core.Attention(index, heads.queries, scale, keys, values)
                program.store_kv(attention, rope(frequencies), buffer(qkv.out))
                if step is last_attend:  # Nothing reads the rest of this layer for other rows.
                    program.keep_outputs([buffer(qkv.out), buffer(qkv.source)])
                program.attend(attention, rope(frequencies), buffer(qkv.out), buffer(out))
            case Tap(index, source):
                program.tap(index, buffer(source))
    return program
