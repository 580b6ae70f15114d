"""Turns a checkpoint's tensors into the arrays of a layout, one linear op at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

import skipstone._core as _core
from skipstone.checkpoint.source import QuantizedMatrix
from skipstone.graph.ops import LinearOp
from skipstone.quantize.layout import (
    Arrays,
    WeightLayout,
    channels_of,
    pad_to_tile,
    part_name,
    strips_of,
)
from skipstone.quantize.pack_blocks import pack_blocks
from skipstone.quantize.smooth import Doubles, random_signs, smoothing_gain
from skipstone.quantize.tensors import FloatMatrix, read_norm, read_vector
from skipstone.types import Progress

# By the name of each linear op, the sum of squares of each of its input channels in calibration.
ActivationStats: TypeAlias = Mapping[str, Doubles]
# Gives a quantized matrix for each of an op's projections.
Quantizer: TypeAlias = Callable[[LinearOp], Iterable[QuantizedMatrix]]


def pack(
    runtime: _core.Runtime,
    layout: WeightLayout,
    progress: Progress,
    stage: str,
    *,
    stats: ActivationStats | None = None,
    quantizer: Quantizer | None = None,
) -> Iterator[tuple[str, NDArray[Any]]]:
    """Yield the layout's arrays in order. Without `stats`, q8 is rotated but not smoothed.

    Row-major matrices come from `quantizer`, or else from the checkpoint, which must have them.
    A lookup table comes in chunks of rows, each under the name of the whole array.
    """
    tensors, linears = layout.tensors, layout.linears
    tensors.verify()
    for done, op in enumerate(linears):
        progress(stage, done, len(linears))
        parts = {p: np.zeros(s.shape, s.numpy_type) for p, s in layout.parts(op).items()}
        weights = [projection.weight for projection in op.projections]
        if op.name in layout.blocks:
            pack_blocks(runtime, tensors, weights, layout.blocks[op.name], parts["packed"])
            if op.norm:
                parts["gain"][: op.source.width] = read_norm(tensors, op)
        elif op.name in layout.quant_types:
            matrices = quantizer(op) if quantizer else tensors.read_quantized(weights)
            _pack_quantized(runtime, op, matrices, read_norm(tensors, op), parts)
        else:
            _pack_floats(runtime, layout, op, stats[op.name] if stats else None, parts)
        for index, projection in enumerate(op.projections):
            if projection.bias:
                parts["bias"][channels_of(op, index)] = read_vector(tensors, projection.bias)
        yield from ((part_name(op, part), array) for part, array in parts.items())
    for vector in layout.vectors:
        values = read_vector(tensors, vector).astype(np.float32).reshape(-1)
        yield vector.name, np.pad(values, (0, pad_to_tile(vector.size) - vector.size))
    for lookup in layout.lookup_tables.values():
        yield from lookup.pack(runtime)
    if table := layout.float_embedding:
        matrix = FloatMatrix(tensors, table)
        matrix.column_sumsq()  # Refuses NaN and infinity.
        yield table.name, matrix.bytes
    progress(stage, len(linears), len(linears))


def _pack_quantized(
    runtime: _core.Runtime,
    op: LinearOp,
    matrices: Iterable[QuantizedMatrix],
    norm: Doubles,
    parts: Arrays,
) -> None:
    for index, (kind, codes, scales, gain) in enumerate(matrices):
        _core.pack_quantized(
            runtime, codes, _core.DType[kind], *strips_of(op, index), parts["packed"]
        )
        parts["scales"][channels_of(op, index)] = scales
        if index == 0:  # The matrices share their gain.
            parts["gain"][: len(gain)] = gain * norm
            if "table_gain" in parts:
                parts["table_gain"][: len(gain)] = gain


def _pack_floats(
    runtime: _core.Runtime,
    layout: WeightLayout,
    op: LinearOp,
    input_sumsq: Doubles | None,
    parts: Arrays,
) -> None:
    """Keeps the floats, or rounds them to q8."""
    tensors, kind, width = layout.tensors, layout.weight_type(op), op.source.width
    matrices = [FloatMatrix(tensors, p.weight, widen=kind == "f32") for p in op.projections]
    weight_sumsq = sum((matrix.column_sumsq() for matrix in matrices), np.zeros(width))
    norm, packed = read_norm(tensors, op), parts["packed"]
    if kind != "q8":
        for index, matrix in enumerate(matrices):
            _core.pack_floats(runtime, matrix.bytes, matrix.type, *strips_of(op, index), packed)
        if op.norm:
            parts["gain"][:width] = norm
        return
    # With x the input before the norm's weight: W (norm x) = (W norm / gain) (gain x).
    if input_sumsq is None:
        gain = random_signs(width) * np.where(norm == 0, 1.0, norm)
    else:
        gain = random_signs(width) * smoothing_gain(input_sumsq, weight_sumsq * norm * norm)
    parts["gain"][:width] = gain
    factors = np.zeros(pad_to_tile(width), np.float32)
    factors[:width] = norm / gain
    for index, matrix in enumerate(matrices):
        strips = strips_of(op, index)
        _core.pack_q8(runtime, matrix.bytes, matrix.type, factors, *strips, packed, parts["scales"])
