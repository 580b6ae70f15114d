"""Reads the orientation from EXIF data, which is laid out as a TIFF file is.

Pillow's own reader warns or fails if any other entry is damaged, as editors often leave them.
"""

import re
import struct
from contextlib import suppress

_START = re.compile(rb"II\*\0|MM\0\*")
_ORIENTATION, _LONG, _ENTRY_BYTES = 0x0112, 4, 12


def orientation(exif: bytes) -> int:
    """From 1, which is upright, to 8. It is 1 if the entry is missing or cannot be read."""
    if not (start := _START.search(exif, 0, 20)):
        return 1
    tiff, order = memoryview(exif)[start.start() :], "<" if start[0].startswith(b"II") else ">"
    with suppress(struct.error):  # The data may end anywhere.
        (directory,) = struct.unpack_from(f"{order}I", tiff, 4)
        (count,) = struct.unpack_from(f"{order}H", tiff, directory)
        for at in range(directory + 2, directory + 2 + _ENTRY_BYTES * count, _ENTRY_BYTES):
            tag, kind = struct.unpack_from(f"{order}HH", tiff, at)
            if tag == _ORIENTATION:
                (value,) = struct.unpack_from(order + ("I" if kind == _LONG else "H"), tiff, at + 8)
                return int(value) if 1 <= value <= 8 else 1
    return 1
