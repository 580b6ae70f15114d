"""Reads a checkpoint's tensors for packing, and refuses those that are not finite."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import skipstone._core as _core
from skipstone.checkpoint.source import TensorSource
from skipstone.errors import ModelError
from skipstone.graph.ops import LinearOp
from skipstone.graph.values import Tensor
from skipstone.quantize.smooth import Doubles


class FloatMatrix:
    """A matrix or some of its rows, as the bytes and the type that the core takes."""

    def __init__(
        self, tensors: TensorSource, tensor: Tensor, rows: slice = slice(None), widen: bool = False
    ) -> None:
        values = tensors.read(tensor, rows)
        self.type = _core.DType["f32" if widen else tensors.dtype(tensor)]
        self.bytes = (values.astype(np.float32, copy=False) if widen else values).view(np.uint8)
        self._tensor = tensor

    def column_sumsq(self, total: Doubles | None = None) -> Doubles:
        """Each column's sum of squares, added to `total` if given. Refuses NaN and infinity."""
        total = np.zeros(self._tensor.shape[1]) if total is None else total
        _core.add_power(self.bytes, self.type, total)
        return require_finite(total, self._tensor)


def read_vector(tensors: TensorSource, tensor: Tensor) -> Doubles:
    return require_finite(tensors.read(tensor).astype(np.float64), tensor)


def read_norm(tensors: TensorSource, op: LinearOp) -> Doubles:
    """The weight of the norm that is fused into the op, or ones."""
    return read_vector(tensors, op.norm.weight) if op.norm else np.ones(op.source.width)


def require_finite(values: NDArray[Any], tensor: Tensor) -> NDArray[Any]:
    if not np.isfinite(values).all():
        raise ModelError(
            f"The tensor {tensor.name} holds NaN or infinity. Download the model again, or export "
            "it again in bf16 or f32."
        )
    return values
