"""Turns a checkpoint's tensors into the arrays of a layout, one product at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

import skipstone._core as _core
from skipstone.checkpoint.reader import Checkpoint
from skipstone.checkpoint.source import QuantizedMatrix
from skipstone.graph.plan import Product
from skipstone.graph.values import Tensor
from skipstone.quantize.layout import Arrays, Layout, channels_of, key, padded, strips_of
from skipstone.quantize.smooth import Doubles, balance, signs
from skipstone.quantize.tensors import finite, read_norm, read_vector
from skipstone.types import Progress

# Gives the plain rows of each of a product's projections.
Rounding: TypeAlias = Callable[[Product], Iterable[QuantizedMatrix]]


def pack(
    runtime: _core.Runtime,
    layout: Layout,
    input_powers: Mapping[str, Doubles],
    progress: Progress,
    stage: str,
    rounding: Rounding | None = None,
) -> Iterator[tuple[str, NDArray[Any]]]:
    """Yield the layout's arrays in order. A q8 product with no input power is only rotated.

    Plain rows come from `rounding`, or else from the checkpoint, which is then a quantized one.
    """
    layout.checkpoint.tensors.verify()
    products = layout.products
    for done, product in enumerate(products):
        progress(stage, done, len(products))
        parts = {part: np.zeros(s.shape, s.dtype) for part, s in layout.parts(product).items()}
        if product.name in layout.codes:
            matrices = rounding(product) if rounding else _stored_rows(layout, product)
            _pack_rows(runtime, layout, product, matrices, parts)
        else:
            _pack_tensors(runtime, layout, product, input_powers.get(product.name), parts)
        for index, bias in enumerate(projection.bias for projection in product.projections):
            if bias:
                parts["bias"][channels_of(product, index)] = read_vector(layout.checkpoint, bias)
        yield from ((key(product, part), array) for part, array in parts.items())
    for vector in layout.plan.vectors:
        values = read_vector(layout.checkpoint, vector).astype(np.float32).reshape(-1)
        yield vector.name, np.pad(values, (0, padded(vector.size) - vector.size))
    for table in layout.tables:
        yield table.name, _Matrix(layout.checkpoint, table).bytes
    progress(stage, len(products), len(products))


class _Matrix:
    def __init__(self, checkpoint: Checkpoint, tensor: Tensor, widen: bool = False) -> None:
        values = checkpoint.tensors.read(tensor)
        self.type = _core.DType["f32" if widen else checkpoint.tensors.dtype(tensor)]
        self.bytes = (values.astype(np.float32, copy=False) if widen else values).view(np.uint8)
        power = np.zeros(tensor.shape[1])
        _core.add_power(self.bytes, self.type, power)
        self.column_power = finite(power, tensor)


def _stored_rows(layout: Layout, product: Product) -> Iterator[QuantizedMatrix]:
    return layout.checkpoint.tensors.read_quantized(p.weight for p in product.projections)


def _pack_rows(
    runtime: _core.Runtime,
    layout: Layout,
    product: Product,
    matrices: Iterable[QuantizedMatrix],
    parts: Arrays,
) -> None:
    width = product.source.width
    for index, (kind, codes, scales, gain) in enumerate(matrices):
        first, step = strips_of(product, index)
        _core.pack_rounded(runtime, codes, _core.DType[kind], first, step, parts["packed"])
        parts["scales"][channels_of(product, index)] = scales
        if index == 0:
            parts["gain"][:width] = gain * read_norm(layout.checkpoint, product)
            if product is layout.table:
                parts["table_gain"][:width] = gain


def _pack_tensors(
    runtime: _core.Runtime,
    layout: Layout,
    product: Product,
    input_power: Doubles | None,
    parts: Arrays,
) -> None:
    checkpoint, stored, width = layout.checkpoint, layout.stored(product), product.source.width
    matrices = [_Matrix(checkpoint, p.weight, stored == "f32") for p in product.projections]
    norm = read_norm(checkpoint, product)
    if stored == "q8":
        _round(runtime, product, matrices, norm, input_power, parts)
    else:
        for index, matrix in enumerate(matrices):
            strips = strips_of(product, index)
            _core.pack_floats(runtime, matrix.bytes, matrix.type, *strips, parts["packed"])
        if product.norm:
            parts["gain"][:width] = norm


def _round(
    runtime: _core.Runtime,
    product: Product,
    matrices: list[_Matrix],
    norm: Doubles,
    input_power: Doubles | None,
    parts: Arrays,
) -> None:
    """With x the input before the norm's weight: W (norm x) = (W norm / gain) (gain x)."""
    width = product.source.width
    if input_power is None:
        gain = signs(width) * np.where(norm == 0, 1.0, norm)
    else:
        weight_power = sum((matrix.column_power for matrix in matrices), np.zeros(width))
        gain = signs(width) * balance(input_power, weight_power * norm * norm)
    parts["gain"][:width] = gain
    factors = np.zeros(padded(width), np.float32)
    factors[:width] = norm / gain
    packed, scales = parts["packed"], parts["scales"]
    for index, matrix in enumerate(matrices):
        first, step = strips_of(product, index)
        _core.pack_q8(runtime, matrix.bytes, matrix.type, factors, first, step, packed, scales)
