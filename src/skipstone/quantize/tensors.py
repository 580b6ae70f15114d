"""Reads a checkpoint's tensors for packing, and refuses those that are not finite."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import skipstone._core as _core
from skipstone.checkpoint.reader import Checkpoint
from skipstone.errors import ModelError
from skipstone.graph.plan import Product
from skipstone.graph.values import Tensor
from skipstone.quantize.smooth import Doubles


def read_vector(checkpoint: Checkpoint, tensor: Tensor) -> Doubles:
    return finite(checkpoint.tensors.read(tensor).astype(np.float64), tensor)


def read_norm(checkpoint: Checkpoint, product: Product) -> Doubles:
    """The weight of the norm before a product, or ones."""
    if product.norm is None:
        return np.ones(product.source.width)
    return read_vector(checkpoint, product.norm.weight)


def add_column_power(
    checkpoint: Checkpoint, tensor: Tensor, rows: NDArray[Any], power: Doubles
) -> None:
    _core.add_power(rows, _core.DType[checkpoint.tensors.dtype(tensor)], power)
    finite(power, tensor)


def finite(values: Doubles, tensor: Tensor) -> Doubles:
    if not np.isfinite(values).all():
        raise ModelError(
            f"The tensor {tensor.name} holds NaN or infinity. Download the model again, or export "
            "it again in bf16 or f32."
        )
    return values
