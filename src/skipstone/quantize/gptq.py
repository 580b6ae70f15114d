"""Rounds a product's matrices to plain rows of codes, with the errors compensated."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

import skipstone._core as _core
from skipstone.checkpoint.source import BITS, QuantizedMatrix
from skipstone.graph.plan import Product
from skipstone.graph.values import Tensor
from skipstone.quantize.activations import FIRST_WEIGHT, Recording
from skipstone.quantize.layout import Layout, padded
from skipstone.quantize.smooth import Doubles, balance, balance_compensated, signs
from skipstone.quantize.tensors import add_column_power, read_norm

# Far more than GPTQ's usual 1%, because the text that a model will see is not the text that it was
# calibrated on. See csrc/feedback.h.
_SHRINKAGE, _DAMPING = 0.3, 0.15
# An expert may see few tokens or none, and a few rows would pass for a pattern. So every product
# starts as if it had seen this many, with the same power in every direction.
_PRIOR_ROWS = 32
_WEIGHTS_AT_ONCE = 2**24


def round_product(
    runtime: _core.Runtime, layout: Layout, recording: Recording, product: Product
) -> Iterator[QuantizedMatrix]:
    """Yield each projection. They share one gain, since they share one input."""
    checkpoint, codes, width = layout.checkpoint, layout.codes[product.name], product.source.width
    norm, weight_power = read_norm(checkpoint, product), np.zeros(width)
    for projection in product.projections:
        for _, rows in _in_parts(layout, projection.weight):
            add_column_power(checkpoint, projection.weight, rows, weight_power)

    feedback = None
    if product.name not in recording.observers:  # An embedding that is only looked up.
        gain = signs(width).astype(np.float32)
    else:
        input_power = (recording.observers[product.name].power + _PRIOR_ROWS) * norm * norm
        shape = balance if codes == "q8" else balance_compensated
        gain = (signs(width) * shape(input_power, weight_power)).astype(np.float32)
        if codes != "q8":
            feedback = _feedback(runtime, recording, product, gain * norm)

    factors = np.pad(1 / gain, (0, padded(width) - width)).astype(np.float32)
    for weight in (projection.weight for projection in product.projections):
        out = np.empty((weight.shape[0], padded(width) * BITS[codes] // 8), np.uint8)
        scales = np.empty(weight.shape[0], np.float32)
        source, target = _core.DType[checkpoint.tensors.dtype(weight)], _core.DType[codes]
        for part, rows in _in_parts(layout, weight):
            _core.round_rows(
                runtime, rows, source, factors, feedback, target, out[part], scales[part]
            )
        yield QuantizedMatrix(codes, out, scales, gain)


def _in_parts(layout: Layout, matrix: Tensor) -> Iterator[tuple[slice, NDArray[Any]]]:
    step = padded(_WEIGHTS_AT_ONCE // matrix.shape[1])
    for first in range(0, matrix.shape[0], step):
        part = slice(first, first + step)
        yield part, layout.checkpoint.tensors.read(matrix, part).view(np.uint8)


def _feedback(
    runtime: _core.Runtime, recording: Recording, product: Product, gain: Doubles
) -> _core.Feedback:
    depth = padded(product.source.width)
    gram = np.zeros((depth, depth), np.float32)
    _core.add_gram(runtime, recording.first_rows(product), _core.DType.bf16, gram)
    gram *= FIRST_WEIGHT
    gram[np.diag_indices(depth)] += _PRIOR_ROWS
    for rows in recording.rows(product):
        _core.add_gram(runtime, rows, _core.DType.bf16, gram)
    return _core.Feedback(runtime, gram, gain.astype(np.float32), _SHRINKAGE, _DAMPING)
