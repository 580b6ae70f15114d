"""The arrays that a packed model consists of, known before any weight is read."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from skipstone._core import LANES, TILE
from skipstone.checkpoint.reader import Checkpoint
from skipstone.checkpoint.source import QUANT_TYPES, QuantType
from skipstone.errors import ConfigError
from skipstone.graph.plan import Buffer, Plan, Product
from skipstone.graph.values import Projection
from skipstone.quantize.mixed_precision import choose_codes
from skipstone.types import Quantization

Stored: TypeAlias = Literal["q4", "q6", "q8", "bf16", "f16", "f32"]
Arrays: TypeAlias = Mapping[str, NDArray[Any]]

_BITS: dict[Stored, int] = {"q4": 4, "q6": 6, "q8": 8, "bf16": 16, "f16": 16, "f32": 32}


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


def choose_format(checkpoint: Checkpoint, asked: Quantization | None) -> Quantization:
    own = checkpoint.tensors.quantization
    if own and asked and asked != own:
        raise ConfigError(
            f"{checkpoint.folder} is quantized to {own}, so it cannot run as {asked}. Ask for "
            f"{own}, or name the model that it was made from."
        )
    return own or asked or "q8"


class Layout:
    """A quantized checkpoint has a format of its own, whatever `quantization` says.

    Such a one is packed from plain rows of codes (csrc/rounded.h). So are q4 and q6, and q8 if
    `plain_rows` asks for it. Then the embedding is codes too, and no second copy of a tied head.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        plan: Plan,
        quantization: Quantization,
        lender: "Layout | None" = None,
        *,
        plain_rows: bool = False,
    ) -> None:
        self.checkpoint = checkpoint
        self.lender = lender  # Holds the borrowed tensors, which have no slots here.
        self.plan = plan
        # A quantized folder keeps the prediction head that its model ships in floats.
        self.from_folder = bool(checkpoint.tensors.quantization) and not plan.head.borrowed
        self.quantization = (self.from_folder and checkpoint.tensors.quantization) or quantization
        self.products = plan.products
        self.table: Product | None = None  # The product in whose strips tokens are looked up.
        self.codes: dict[
            str, QuantType
        ] = {}  # By the name of each product that comes from plain rows.
        small = self.quantization in ("q4", "q6")
        if self.quantization != "none" and (self.from_folder or small or plain_rows):
            self.table = _as_product(plan)
            self.products += [] if self.table is plan.head else [self.table]
            self.codes = (
                _stored_codes(checkpoint, self.products)
                if self.from_folder
                else choose_codes(plan, self.table, self.quantization)
            )
        self.tables = [] if self.table else plan.tables  # Those that are kept in floats.
        self.slots = {
            key(product, part): slot
            for product in self.products
            for part, slot in self.parts(product).items()
        }
        for vector in plan.vectors:
            self.slots[vector.name] = Slot((padded(vector.size),))
        # Last, because theirs are the only sizes that need not be whole vectors.
        for table in self.tables:
            rows, columns = table.shape
            self.slots[table.name] = Slot(
                (rows, columns * _BITS[checkpoint.tensors.dtype(table)] // 8)
            )
        self.nbytes = sum(slot.nbytes for slot in self.slots.values())

    @property
    def bytes_per_step(self) -> int:
        """What one token reads: no table, and of the experts only those that it chooses."""
        unread = sum(self.slots[table.name].nbytes for table in self.tables)
        if self.table and self.table is not self.plan.head:
            unread += sum(slot.nbytes for slot in self.parts(self.table).values())
        for product in self.plan.products:
            if product.share != (1, 1):
                whole = self.slots[key(product, "packed")].nbytes
                unread += whole - product.used(whole)
        return self.nbytes - unread

    @property
    def table_keys(self) -> list[str]:
        """The arrays that looking a token up reads."""
        if self.table is None:
            return [self.plan.embedding.name]
        return [key(self.table, part) for part in ("packed", "scales", "table_gain")]

    def stored(self, product: Product) -> Stored:
        if product.name in self.codes:
            return self.codes[product.name]
        if self.quantization == "q8" and not product.exact and not self.table:
            return "q8"
        dtypes = {self.checkpoint.tensors.dtype(p.weight) for p in product.projections}
        return dtypes.pop() if len(dtypes) == 1 else "f32"

    def parts(self, product: Product) -> dict[str, Slot]:
        """The arrays of one product, most of them named as the arguments of `_core.Linear`."""
        stored, depth = self.stored(product), padded(product.source.width)
        channels = padded(int(channels_of(product, -1)[-1]) + 1)
        rounded, normed = stored in QUANT_TYPES, product.norm is not None
        biased = any(projection.bias for projection in product.projections)
        parts = {
            "packed": (True, (channels // LANES, depth * LANES * _BITS[stored] // 8)),
            "scales": (rounded, (channels,)),
            "bias": (biased, (channels,)),
            "gain": (rounded or normed, (depth,)),
            "table_gain": (product is self.table, (depth,)),  # The same, without the norm's weight.
        }
        return {part: Slot(shape) for part, (present, shape) in parts.items() if present}


def _as_product(plan: Plan) -> Product:
    """The embedding: the head if the two are tied, and otherwise a product that never runs."""
    table = plan.embedding
    if [projection.weight for projection in plan.head.projections] == [table]:
        return plan.head
    source, out = Buffer("residual", table.shape[1]), Buffer("table", table.shape[0])
    return Product(source, None, (Projection(table),), "store", out)


def _stored_codes(checkpoint: Checkpoint, products: list[Product]) -> dict[str, QuantType]:
    stored = {p.name: checkpoint.tensors.encoding(p.projections[0].weight) for p in products}
    return {name: QUANT_TYPES[kind] for name, kind in stored.items() if kind in QUANT_TYPES}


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
