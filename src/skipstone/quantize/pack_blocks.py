"""Repacks block-quantized matrices for the kernel, without loss, a slice of rows at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import skipstone._core as _core
from skipstone.checkpoint.blocks import BlockFormat, BlockMatrix
from skipstone.checkpoint.source import TensorSource
from skipstone.graph.values import Tensor
from skipstone.quantize.block_layout import BlockLayout, pack_rows
from skipstone.quantize.layout import pad_to_tile
from skipstone.quantize.tensors import require_finite

_SLICE_WEIGHTS = 2**21  # Read at once: few enough that a source decodes them in the CPU's cache.


def pack_blocks(
    runtime: _core.Runtime,
    tensors: TensorSource,
    matrices: Sequence[Tensor],
    layout: BlockLayout,
    packed: NDArray[Any],
) -> None:
    """Fill `packed`, which starts as zeros. `layout` has a placement for each of the matrices."""
    strips, height = layout.view(packed), pad_to_tile(_SLICE_WEIGHTS // layout.inputs)
    for tensor, (form, count, first, step) in zip(matrices, layout.placements, strict=True):
        for start in range(0, count, height):
            rows = slice(start, min(start + height, count))
            if tensors.block_format(tensor):
                matrix = tensors.read_blocks(tensor, rows)
            else:
                matrix = _round_to_blocks(require_finite(tensors.read(tensor, rows), tensor), form)
            pack_rows(
                runtime, tensor, matrix, strips, first + start // _core.LANES * step, step, packed
            )


def _round_to_blocks(weights: NDArray[Any], form: BlockFormat) -> BlockMatrix:
    """For a matrix that has no codes of its own, and is fused with one that has."""
    groups = weights.astype(np.float32).reshape(len(weights), -1, form.group)
    largest = np.float32(form.zero - 1)
    with np.errstate(over="ignore"):  # The caller refuses such a scale.
        scales = (np.abs(groups).max(axis=2) / largest).astype(np.float16)
    divisors = np.where(scales == 0, 1, scales).astype(np.float32)[..., None]
    codes = np.rint(groups / divisors).clip(-largest, largest) + form.zero
    return BlockMatrix(form, codes.astype(np.uint8).reshape(weights.shape), scales)
