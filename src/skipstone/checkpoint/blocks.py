"""Weights that their publisher quantized in blocks, in one form for every file format.

A row is cut into groups of inputs, and a superblock is a run of groups. In float32, with one
rounding for each operation:

    weight = (scale * multiplier) * value(code) - (min_scale * min_multiplier)

Each superblock has a scale and a min_scale, and each group has the two multipliers. This is the
arithmetic of GGUF's K-quants, and the other formats are the cases in which some terms are absent.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    from numpy.typing import NDArray


@dataclass(frozen=True, kw_only=True)
class BlockFormat:
    bits: int  # Of a code: 2 to 8.
    group: int  # Inputs: a multiple of 16. A row is whole superblocks.
    superblock: int  # Inputs: a multiple of `group`.
    zero: int = 0  # value(code) is code - zero,
    table: tuple[int, ...] | None = None  # or, for 4 bits, one of these 16 int8 values.
    # Of the scales and min_scales. Byte b of e8m0 stands for 2^(b - 128).
    scale_type: Literal["f16", "bf16", "f32", "e8m0"] = "f16"
    multiplier_bits: int = 0  # 8 if they are signed, and fewer if not. With 0 they are all 1.
    has_min: bool = False
    min_multiplier_bits: int = 0  # They are unsigned. With 0 they are all 1.


class BlockMatrix(NamedTuple):
    """Row-major arrays. A term that the format lacks is None."""

    format: BlockFormat
    codes: "NDArray[Any]"  # uint8 [rows, inputs]
    scales: "NDArray[Any]"  # [rows, superblocks], of `scale_type`: uint8 for e8m0.
    multipliers: "NDArray[Any] | None" = None  # int8 [rows, groups]
    min_scales: "NDArray[Any] | None" = None  # As `scales`.
    min_multipliers: "NDArray[Any] | None" = None  # uint8 [rows, groups]

    def take(self, rows: "slice | list[int] | NDArray[Any]") -> "BlockMatrix":
        """These rows, in this order."""
        codes, scales, *optional = (None if part is None else part[rows] for part in self[1:])
        assert codes is not None
        assert scales is not None
        return BlockMatrix(self.format, codes, scales, *optional)

    def dequantize(self) -> "NDArray[Any]":
        """The weights, in float32."""
        import numpy as np

        form, (rows, inputs) = self.format, self.codes.shape

        def by_group(scales: "NDArray[Any]", multipliers: "NDArray[Any] | None") -> "NDArray[Any]":
            if form.scale_type == "e8m0":
                scales = np.ldexp(np.float32(1), scales.astype(np.int32) - 128)
            floats = scales.astype(np.float32).repeat(form.superblock // form.group, axis=1)
            return (floats if multipliers is None else floats * multipliers)[..., None]

        values = np.array(form.table or range(-form.zero, 2**form.bits - form.zero), np.float32)
        groups = self.codes.reshape(rows, inputs // form.group, form.group)
        weights: NDArray[Any] = values[groups]
        weights *= by_group(self.scales, self.multipliers)
        if self.min_scales is not None:
            weights -= by_group(self.min_scales, self.min_multipliers)
        return weights.reshape(rows, inputs)
