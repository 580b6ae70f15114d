"""Turns a checkpoint's tensors into the arrays of a layout, one product at a time."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

import skipstone._core as _core
from skipstone.errors import ModelError
from skipstone.models.checkpoint import Checkpoint
from skipstone.models.graph import Tensor
from skipstone.models.plan import Product
from skipstone.quantize.layout import Arrays, Layout, channels_of, key, padded, strips_of
from skipstone.quantize.smooth import Doubles, balance, signs
from skipstone.types import Progress


def pack(
    runtime: _core.Runtime,
    layout: Layout,
    input_powers: Mapping[str, Doubles],
    progress: Progress,
    stage: str,
) -> Iterator[tuple[str, NDArray[Any]]]:
    """Yield the layout's arrays in order. A q8 product with no input power is only rotated."""
    products = layout.plan.products
    for done, product in enumerate(products):
        progress(stage, done, len(products))
        parts = _pack_product(runtime, layout, product, input_powers.get(product.name))
        yield from ((key(product, part), array) for part, array in parts.items())
    for norm in layout.plan.norms:
        gain = _vector(layout.checkpoint, norm.weight).astype(np.float32)
        yield norm.weight.name, np.pad(gain, (0, padded(len(gain)) - len(gain)))
    for table in layout.plan.tables:
        yield table.name, _Matrix(layout.checkpoint, table).bytes
    progress(stage, len(products), len(products))


class _Matrix:
    def __init__(self, checkpoint: Checkpoint, tensor: Tensor, widen: bool = False) -> None:
        values = checkpoint.read(tensor)
        self.type = _core.DType["f32" if widen else checkpoint.dtype(tensor)]
        self.bytes = (values.astype(np.float32, copy=False) if widen else values).view(np.uint8)
        power = np.zeros(tensor.shape[1])
        _core.add_power(self.bytes, self.type, power)
        self.column_power = _finite(power, tensor)


def _vector(checkpoint: Checkpoint, tensor: Tensor) -> Doubles:
    return _finite(checkpoint.read(tensor).astype(np.float64), tensor)


def _finite(values: Doubles, tensor: Tensor) -> Doubles:
    if not np.isfinite(values).all():
        raise ModelError(
            f"The tensor {tensor.name} holds NaN or infinity. Download the model again, or export "
            "it again in bf16 or f32."
        )
    return values


def _pack_product(
    runtime: _core.Runtime, layout: Layout, product: Product, input_power: Doubles | None
) -> Arrays:
    checkpoint, stored, width = layout.checkpoint, layout.stored(product), product.source.width
    parts = {part: np.zeros(s.shape, s.dtype) for part, s in layout.parts(product).items()}
    matrices = [_Matrix(checkpoint, p.weight, stored == "f32") for p in product.projections]
    norm = _vector(checkpoint, product.norm.weight) if product.norm else np.ones(width)
    if stored == "q8":
        _round(runtime, product, matrices, norm, input_power, parts)
    else:
        for index, matrix in enumerate(matrices):
            strips = strips_of(product, index)
            _core.pack_floats(runtime, matrix.bytes, matrix.type, *strips, parts["packed"])
        if product.norm:
            parts["gain"][:width] = norm
    for index, projection in enumerate(product.projections):
        if projection.bias:
            parts["bias"][channels_of(product, index)] = _vector(checkpoint, projection.bias)
    return parts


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
