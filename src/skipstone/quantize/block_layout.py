"""Where block-quantized matrices lie in a packed array. csrc/kernels/blocks.h gives the bytes."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import skipstone._core as _core
from skipstone._core import LANES, TILE
from skipstone.checkpoint.blocks import BlockFormat, BlockMatrix
from skipstone.graph.values import Tensor
from skipstone.quantize.tensors import require_finite

_ALIGNMENT = 64  # Bytes, so that the next array starts on a cache line.


class Placement(NamedTuple):
    """One matrix among those that are fused. Its strips are the `first`, then every `step`th."""

    format: BlockFormat
    rows: int
    first: int = 0
    step: int = 1

    @property
    def strips(self) -> range:
        return range(self.first, self.first + -(-self.rows // LANES) * self.step, self.step)


class BlockLayout(NamedTuple):
    """Matrices that read the same `inputs`. Each keeps its own format, and none is widened."""

    inputs: int
    placements: Sequence[Placement]

    @property
    def nbytes(self) -> int:
        sizes = (
            len(p.strips) * _scheme(p.format).strip_bytes(self.inputs) for p in self.placements
        )
        return -(-sum(sizes) // _ALIGNMENT) * _ALIGNMENT

    def view(self, packed: NDArray[Any]) -> _core.BlockStrips:
        """The core's view of `nbytes` packed bytes."""
        formats = list(dict.fromkeys(placement.format for placement in self.placements))
        tiles = max(placement.strips[-1] for placement in self.placements) * LANES // TILE + 1
        choices = np.full(tiles * TILE // LANES, -1, np.int32)
        for placement in self.placements:
            strips = placement.strips
            choices[strips.start : strips.stop : strips.step] = formats.index(placement.format)
        return _core.BlockStrips(list(map(_scheme, formats)), choices, self.inputs, packed)


def pack_rows(
    runtime: _core.Runtime,
    tensor: Tensor,
    rows: BlockMatrix,
    strips: _core.BlockStrips,
    first: int,
    step: int,
    packed: NDArray[Any],
) -> None:
    """Put some rows of `tensor` in the `first` of the strips, and then in every `step`th."""
    for scales in (rows.scales, rows.min_scales):
        if scales is not None:
            require_finite(scales, tensor)
    parts: Iterator[Any] = (
        p if p is None else np.ascontiguousarray(p).view(np.uint8) for p in rows[1:]
    )
    strips.pack(runtime, first, step, packed, *parts)


@cache
def _scheme(form: BlockFormat) -> _core.BlockScheme:
    converted: dict[str, Any] = {
        "table": form.table or (),
        "scale_type": _core.ScaleType[form.scale_type],
    }
    return _core.BlockScheme(**asdict(form) | converted)
