"""The header of a safetensors file, for writers that stream their tensors after it.

The safetensors library's own writer needs every tensor in memory at once.
"""

import json
import math
from collections.abc import Mapping
from typing import NamedTuple

# For each safetensors type, NumPy's name for it and its size in bytes.
TYPES = {
    "BOOL": ("?", 1),
    "U8": ("u1", 1),
    "I8": ("i1", 1),
    "I16": ("<i2", 2),
    "I32": ("<i4", 4),
    "I64": ("<i8", 8),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E5M2": ("float8_e5m2", 1),
    "F8_E8M0": ("float8_e8m0fnu", 1),
    "BF16": ("bfloat16", 2),
    "F16": ("<f2", 2),
    "F32": ("<f4", 4),
    "F64": ("<f8", 8),
}


class TensorSpec(NamedTuple):
    dtype: str  # As safetensors spells it, such as "F32".
    shape: tuple[int, ...]

    @property
    def numpy_type(self) -> str:
        return TYPES[self.dtype][0]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * TYPES[self.dtype][1]


def encode_header(
    tensors: Mapping[str, TensorSpec],
    metadata: Mapping[str, str] | None = None,
    *,
    alignment: int = 8,
    compact: bool = False,
) -> bytes:
    """What precedes the tensors' bytes, which follow in this order with no gaps.

    Its length is a multiple of `alignment`. `compact` leaves the spaces out of the JSON.
    """
    entries: dict[str, object] = {"__metadata__": metadata} if metadata else {}
    start = 0
    for name, spec in tensors.items():
        entries[name] = {**spec._asdict(), "data_offsets": (start, start + spec.nbytes)}
        start += spec.nbytes
    text = json.dumps(entries, separators=(",", ":") if compact else None).encode()
    text += b" " * (-(len(text) + 8) % alignment)
    return len(text).to_bytes(8, "little") + text
