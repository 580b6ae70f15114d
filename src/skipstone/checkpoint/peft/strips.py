"""Lays out an adapter's thin matrices for the core. csrc/kernels/low_rank.h defines the layout."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from numpy.typing import NDArray


def to_strips(matrix: "NDArray[Any]") -> "NDArray[Any]":
    """From [outputs, inputs] to [strips, inputs, the bytes of a strip's outputs]."""
    import numpy as np

    from skipstone._core import LANES

    outputs, inputs = matrix.shape
    padded = np.zeros((-(-outputs // LANES), LANES, inputs), matrix.dtype)
    padded.reshape(-1, inputs)[:outputs] = matrix
    return np.ascontiguousarray(padded.transpose(0, 2, 1)).view(np.uint8)
