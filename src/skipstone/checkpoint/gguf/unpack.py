"""From the bytes of GGUF's block types to `BlockMatrix`, with every code and scale unchanged."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from skipstone.checkpoint.blocks import BlockFormat, BlockMatrix

if TYPE_CHECKING:
    from numpy.typing import NDArray

Array: TypeAlias = "NDArray[Any]"
# For a run of blocks, the arrays of a `BlockMatrix` in its order. Trailing Nones may be left out.
_Parts: TypeAlias = "tuple[Array | None, ...]"

_IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_DOUBLED_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
_CHUNK_WEIGHTS = 2**19  # So that the temporary arrays stay in the CPU's cache.


class _Blocks:
    """Reads a field of each block in a run, by its offsets in the block."""

    def __init__(self, data: Array) -> None:
        self._data = data  # uint8 [blocks, bytes]

    def bytes(self, start: int, stop: int) -> Array:
        # Copied as one item for each block, since NumPy is slow on short rows.
        return self._data[:, start:stop].view(f"V{stop - start}").copy().view("u1")

    def half(self, start: int) -> Array:
        return self.bytes(start, start + 2).view("<f2")

    def bits(self, start: int, stop: int, width: int, run: int, shift: int = 0) -> Array:
        """Fields of `width` bits, a byte each, and moved up by `shift`.

        The lowest fields of `run` bytes come first, then the next fields of the same bytes.
        """
        import numpy as np

        packed = self.bytes(start, stop).reshape(-1)
        if run == 1 and width == 1:
            fields = np.unpackbits(packed, bitorder="little") * np.uint8(1 << shift)
            return fields.reshape(len(self._data), -1)
        # Whole words are shifted, and the mask drops what crossed from one byte to the next.
        words = packed.view("<u8" if (stop - start) % 8 == 0 else "<u2")
        mask = int.from_bytes(bytes([2**width - 1]) * words.itemsize)
        runs = np.empty((packed.size // run, 8 // width), f"V{run}")
        for index in range(8 // width):
            field = words >> index * width & mask
            runs[:, index] = (field << shift if shift else field).view(runs.dtype)
        return runs.view("u1").reshape(len(self._data), -1)


def _q4_0(b: _Blocks) -> _Parts:
    return b.bits(2, 18, 4, 16), b.half(0)


def _q4_1(b: _Blocks) -> _Parts:
    return b.bits(4, 20, 4, 16), b.half(0), None, -b.half(2)


def _q5_0(b: _Blocks) -> _Parts:
    return b.bits(6, 22, 4, 16) | b.bits(2, 6, 1, 1, shift=4), b.half(0)


def _q5_1(b: _Blocks) -> _Parts:
    return b.bits(8, 24, 4, 16) | b.bits(4, 8, 1, 1, shift=4), b.half(0), None, -b.half(2)


def _q8_0(b: _Blocks) -> _Parts:
    return b.bytes(2, 34) ^ 0x80, b.half(0)


def _mxfp4(b: _Blocks) -> _Parts:
    return b.bits(1, 17, 4, 16), b.bytes(0, 1)


def _q2_k(b: _Blocks) -> _Parts:
    both = b.bytes(0, 16)
    return b.bits(16, 80, 2, 32), b.half(80), (both & 15).view("i1"), b.half(82), both >> 4


def _q3_k(b: _Blocks) -> _Parts:
    multipliers = b.bits(96, 104, 4, 8) | b.bits(104, 108, 2, 4, shift=4)
    codes = b.bits(32, 96, 2, 32) | b.bits(0, 32, 1, 32, shift=2)
    return codes, b.half(108), multipliers.view("i1") - 32


def _q4_k(b: _Blocks) -> _Parts:
    return b.bits(16, 144, 4, 32), *_k_scales(b)


def _q5_k(b: _Blocks) -> _Parts:
    return b.bits(48, 176, 4, 32) | b.bits(16, 48, 1, 32, shift=4), *_k_scales(b)


def _k_scales(b: _Blocks) -> _Parts:
    """Eight multipliers and eight min_multipliers of 6 bits, in three words of four bytes.

    The first four of each kind are the low 6 bits of a word's bytes. The last four have their high
    2 bits above those, and their low 4 bits in the third word.
    """
    import numpy as np

    first, second, shared = b.bytes(4, 16).view("<u4").T
    multipliers, min_multipliers = (
        np.stack([own & 0x3F3F3F3F, low & 0x0F0F0F0F | own >> 2 & 0x30303030], axis=1)
        for own, low in ((first, shared), (second, shared >> 4))
    )
    return b.half(0), multipliers.view("i1"), b.half(2), min_multipliers.view("u1")


def _q6_k(b: _Blocks) -> _Parts:
    codes = b.bits(0, 128, 4, 64) | b.bits(128, 192, 2, 32, shift=4)
    return codes, b.half(208), b.bytes(192, 208).view("i1")


def _iq4_xs(b: _Blocks) -> _Parts:
    multipliers = b.bits(4, 8, 4, 1) | b.bits(2, 4, 2, 1, shift=4)
    return b.bits(8, 136, 4, 16), b.half(0), multipliers.view("i1") - 32


class BlockType(NamedTuple):
    format: BlockFormat
    read: Callable[[_Blocks], _Parts]


def _plain(read: Callable[[_Blocks], _Parts], bits: int, **terms: Any) -> BlockType:
    return BlockType(BlockFormat(bits=bits, group=32, superblock=32, **terms), read)


def _k_quant(read: Callable[[_Blocks], _Parts], bits: int, group: int, **terms: Any) -> BlockType:
    return BlockType(BlockFormat(bits=bits, group=group, superblock=256, **terms), read)


def _with_mins(bits: int) -> dict[str, Any]:
    return {"multiplier_bits": bits, "has_min": True, "min_multiplier_bits": bits}


BLOCK_TYPES = {
    "Q4_0": _plain(_q4_0, 4, zero=8),
    "Q4_1": _plain(_q4_1, 4, has_min=True),
    "Q5_0": _plain(_q5_0, 5, zero=16),
    "Q5_1": _plain(_q5_1, 5, has_min=True),
    "Q8_0": _plain(_q8_0, 8, zero=128),
    "IQ4_NL": _plain(_q4_0, 4, table=_IQ4_VALUES),
    "MXFP4": _plain(_mxfp4, 4, table=_DOUBLED_E2M1, scale_type="e8m0"),
    "Q2_K": _k_quant(_q2_k, 2, 16, **_with_mins(4)),
    "Q3_K": _k_quant(_q3_k, 3, 16, zero=4, multiplier_bits=8),
    "Q4_K": _k_quant(_q4_k, 4, 32, **_with_mins(6)),
    "Q5_K": _k_quant(_q5_k, 5, 32, **_with_mins(6)),
    "Q6_K": _k_quant(_q6_k, 6, 16, zero=32, multiplier_bits=8),
    "IQ4_XS": _k_quant(_iq4_xs, 4, 32, table=_IQ4_VALUES, multiplier_bits=8),
}


def unpack(kind: str, data: Array, inputs: int) -> BlockMatrix:
    """`data` is uint8, with one row of bytes for each row of `inputs` weights."""
    import numpy as np

    form, read = BLOCK_TYPES[kind]
    if not len(data):
        return unpack(kind, np.zeros((1, data.shape[1]), np.uint8), inputs).take(slice(0))
    blocks = data.reshape(len(data) * inputs // form.superblock, -1)
    step = _CHUNK_WEIGHTS // form.superblock
    arrays: list[Any] = []
    for start in range(0, len(blocks), step):
        parts = read(_Blocks(blocks[start : start + step]))
        arrays = arrays or [
            None if part is None else np.empty((len(blocks), part.shape[1]), part.dtype)
            for part in parts
        ]
        for array, part in zip(arrays, parts, strict=True):
            if part is not None:
                array[start : start + step] = part
    arrays = [array if array is None else array.reshape(len(data), -1) for array in arrays]
    return BlockMatrix(form, *arrays)
