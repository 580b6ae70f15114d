"""The header of a safetensors file, for writers that stream their tensors after it.

The safetensors library's own writer needs every tensor in memory at once.
"""

import json
import math
from collections.abc import Mapping
from typing import NamedTuple

_ITEM_BYTES = {"U8": 1, "BF16": 2, "F16": 2, "F32": 4, "I64": 8}


class TensorSpec(NamedTuple):
    dtype: str  # As safetensors spells it, such as "F32".
    shape: tuple[int, ...]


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
    for name, (dtype, shape) in tensors.items():
        end = start + math.prod(shape) * _ITEM_BYTES[dtype]
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": (start, end)}
        start = end
    text = json.dumps(entries, separators=(",", ":") if compact else None).encode()
    text += b" " * (-(len(text) + 8) % alignment)
    return len(text).to_bytes(8, "little") + text
