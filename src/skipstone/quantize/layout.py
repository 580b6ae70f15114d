"""The arrays that a packed model consists of, known before any weight is read."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from skipstone._core import LANES, TILE
from skipstone.models.checkpoint import Checkpoint
from skipstone.models.plan import Plan, Product
from skipstone.types import Quantization

Stored: TypeAlias = Literal["q8", "bf16", "f16", "f32"]
Arrays: TypeAlias = Mapping[str, NDArray[Any]]

_BYTES: dict[Stored, int] = {"q8": 1, "bf16": 2, "f16": 2, "f32": 4}


@dataclass(frozen=True)
class Slot:
    """Matrices are held as bytes, and vectors as float32."""

    shape: tuple[int, ...]

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.float32 if len(self.shape) == 1 else np.uint8)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def padded(width: int) -> int:
    return -(-width // TILE) * TILE


class Layout:
    def __init__(
        self,
        checkpoint: Checkpoint,
        plan: Plan,
        quantization: Quantization,
        lender: Checkpoint | None = None,
    ) -> None:
        self.checkpoint = checkpoint
        self.lender = lender or checkpoint  # Holds the borrowed tensors, which have no slots here.
        self.plan = plan
        self.quantization = quantization
        self.slots = {
            key(product, part): slot
            for product in plan.products
            for part, slot in self.parts(product).items()
        }
        for norm in plan.norms:
            self.slots[norm.weight.name] = Slot((padded(norm.weight.shape[0]),))
        # Last, because theirs are the only sizes that need not be whole vectors.
        for table in plan.tables:
            rows, columns = table.shape
            self.slots[table.name] = Slot((rows, columns * _BYTES[checkpoint.dtype(table)]))
        self.nbytes = sum(slot.nbytes for slot in self.slots.values())

    @property
    def bytes_per_step(self) -> int:
        """What one token reads: no table, and of the experts only those that it chooses."""
        unread = sum(self.slots[table.name].nbytes for table in self.plan.tables)
        for product in self.plan.products:
            if product.share != (1, 1):
                whole = self.slots[key(product, "packed")].nbytes
                unread += whole - product.used(whole)
        return self.nbytes - unread

    def stored(self, product: Product) -> Stored:
        if self.quantization == "q8" and not product.exact:
            return "q8"
        dtypes = {self.checkpoint.dtype(p.weight) for p in product.projections}
        return dtypes.pop() if len(dtypes) == 1 else "f32"

    def parts(self, product: Product) -> dict[str, Slot]:
        """The arrays of one product, named as the arguments of `_core.Linear`."""
        stored, depth = self.stored(product), padded(product.source.width)
        channels = padded(int(channels_of(product, -1)[-1]) + 1)
        rounded, normed = stored == "q8", product.norm is not None
        biased = any(projection.bias for projection in product.projections)
        parts = {
            "packed": (True, (channels // LANES, depth * LANES * _BYTES[stored])),
            "scales": (rounded, (channels,)),
            "bias": (biased, (channels,)),
            "gain": (rounded or normed, (depth,)),
        }
        return {part: Slot(shape) for part, (present, shape) in parts.items() if present}


def key(product: Product, part: str) -> str:
    return f"{product.name}/{part}"


def strips_of(product: Product, index: int) -> tuple[int, int]:
    """The first strip of a product's `index`th projection, and the step to each next one."""
    index %= len(product.projections)
    if product.gated:  # Each pair has whole tiles of its own.
        pair = padded(2 * product.projections[0].weight.shape[0]) // LANES
        return index // 2 * pair + index % 2, 2
    return sum(-(-p.weight.shape[0] // LANES) for p in product.projections[:index]), 1


def channels_of(product: Product, index: int) -> NDArray[np.intp]:
    """The channel of the fused matrix that each output of that projection is."""
    first, step = strips_of(product, index)
    outputs = np.arange(product.projections[index].weight.shape[0])
    return (first + outputs // LANES * step) * LANES + outputs % LANES
