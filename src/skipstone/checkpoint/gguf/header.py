"""Reads and checks the header of one GGUF file.

The `gguf` package's reader makes an array for each string of a vocabulary, which takes seconds,
and believes every count. This one reads forwards only, so it also works on a download.
"""

import math
import struct
from itertools import pairwise
from typing import Any, BinaryIO, NamedTuple

from skipstone.checkpoint.files import DOWNLOAD_AGAIN
from skipstone.checkpoint.gguf.foreign import not_gguf_error
from skipstone.errors import ModelError

# The largest vocabularies make headers of 16 MB, with about a million items in their arrays.
MAX_HEADER_BYTES, MAX_ITEMS, MAX_KEYS, MAX_TENSORS = 2**27, 2**23, 2**16, 2**17
_READ_BYTES = 2**20
_MAX_DIMENSIONS = 4
_STRING, _ARRAY = 8, 9
# The `struct` code of each other type of value.
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?"}
_NUMBERS |= {10: "Q", 11: "q", 12: "d"}
# Types that the `gguf` package does not list: they were withdrawn, or are newer than it.
_OTHER_TYPES = {4: "Q4_2 or Ollama's first MXFP4", 5: "Q4_3", 42: "Q2_0", 43: "F8_E4M3"}
_OTHER_TYPES |= {31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8"}


class TensorInfo(NamedTuple):
    name: str
    type: str  # Such as "F16" or "Q4_K".
    shape: tuple[int, ...]  # Outermost first, as in NumPy. The file lists it the other way.
    start: int  # The offset of its bytes in the file.
    nbytes: int
    shard: int = 0


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]


def damaged_error(name: str, how: str) -> ModelError:
    return ModelError(f"{name} is damaged: {how}. {DOWNLOAD_AGAIN}")


def unreadable_type_error(name: str, tensor: str, kind: str) -> ModelError:
    return ModelError(
        f"{name} stores the tensor {tensor!r:.80} as {kind}, which cannot be read. Choose another "
        "quantization of the model, such as Q4_K_M."
    )


def read_header(stream: BinaryIO, name: str, size: int | None = None) -> Header:
    """`name` is for messages. With the file's `size`, a file that was cut short is refused."""
    reader = _Reader(stream, name, size)
    reader.read_magic()
    tensor_count = reader.count(MAX_TENSORS, "tensors", item_bytes=24)
    metadata = {}
    for _ in range(reader.count(MAX_KEYS, "settings", item_bytes=13)):
        [key] = reader.strings(1)
        if key in metadata:
            raise damaged_error(name, f"it has the setting {key!r:.80} twice")
        metadata[key] = reader.value()
    listed = [reader.tensor() for _ in range(tensor_count)]

    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise damaged_error(name, f"its alignment, {alignment!r:.80}, is not a power of two")
    data_start = -(-reader.position // alignment) * alignment
    tensors: dict[str, TensorInfo] = {}
    for info in listed:
        if info.name in tensors:
            raise damaged_error(name, f"it has the tensor {info.name!r:.80} twice")
        if info.start % alignment:
            raise damaged_error(name, f"the tensor {info.name!r:.80} is not aligned")
        tensors[info.name] = info._replace(start=data_start + info.start)
    _check_extents(sorted(tensors.values(), key=lambda info: info.start), name, size)
    return Header(metadata, tensors)


def _check_extents(ordered: list[TensorInfo], name: str, size: int | None) -> None:
    for one, other in pairwise(ordered):
        if one.start + one.nbytes > other.start:
            raise damaged_error(
                name, f"the tensors {one.name!r:.80} and {other.name!r:.80} overlap"
            )
    if ordered and size is not None and (end := ordered[-1].start + ordered[-1].nbytes) > size:
        raise ModelError(
            f"{name} is cut short: it has {size:,} bytes, and its tensors need {end:,}. Finish "
            "the download, or download the model again."
        )


class _Reader:
    """Every length is checked against the limits and the file's size before it is read."""

    def __init__(self, stream: BinaryIO, name: str, size: int | None) -> None:
        self._stream, self._name, self._size = stream, name, size
        self._buffer, self._at = b"", 0
        self._dropped = 0  # The bytes that came before the buffer.
        self._items_left = MAX_ITEMS

    @property
    def position(self) -> int:
        return self._dropped + self._at

    def read_magic(self) -> None:
        self._buffer = self._stream.read(_READ_BYTES)
        if not self._buffer.startswith(b"GGUF"):
            raise not_gguf_error(self._name, self._buffer)
        self._at = 4
        if (version := self.number("I")) in (2, 3):
            return
        if version == 1:
            cause = "is in version 1 of GGUF, which was withdrawn in 2023. Choose a newer file"
        elif version in (1 << 24, 2 << 24, 3 << 24):
            cause = "is a big-endian GGUF file. Choose the usual, little-endian one"
        else:
            cause = (
                f"claims version {version} of GGUF, and only 2 and 3 can be read. Download the "
                "model again, or upgrade Skipstone"
            )
        raise ModelError(f"{self._name} {cause}.")

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def numbers(self, code: str, count: int) -> list[Any]:
        self._need(nbytes := count * struct.calcsize(f"<{code}"))
        values = struct.unpack_from(f"<{count}{code}", self._buffer, self._at)
        self._at += nbytes
        return list(values)

    def count(self, maximum: int, what: str, item_bytes: int) -> int:
        count: int = self.number("Q")
        if count > maximum:
            raise damaged_error(self._name, f"its header claims {count:,} {what}, over the limit")
        self._check_room(count * item_bytes)
        return count

    def strings(self, count: int) -> list[str]:
        # A vocabulary is most of a header, so this loop keeps its state in locals.
        found, unpack = [], struct.Struct("<Q").unpack_from
        buffer, at = self._buffer, self._at
        for _ in range(count):
            start = at + 8
            if start > len(buffer) or (end := start + unpack(buffer, at)[0]) > len(buffer):
                self._at = at
                self._need(length := self.number("Q"))
                buffer, start, end = self._buffer, self._at, self._at + length
            found.append(buffer[start:end].decode("utf-8", "backslashreplace"))
            at = end
        self._at = at
        return found

    def value(self) -> Any:
        kind, count = self.number("I"), 1
        if is_array := kind == _ARRAY:
            kind, count = self.number("I"), self.count(self._items_left, "items in an array", 1)
            self._items_left -= count
        if kind != _STRING and kind not in _NUMBERS:
            how = "nested arrays" if kind == _ARRAY else f"a value of the unknown type {kind}"
            raise damaged_error(self._name, f"its header has {how}")
        values = self.strings(count) if kind == _STRING else self.numbers(_NUMBERS[kind], count)
        return values if is_array else values[0]

    def tensor(self) -> TensorInfo:
        """Its `start` counts from the end of the header."""
        from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

        [name], rank = self.strings(1), self.number("I")
        if rank > _MAX_DIMENSIONS:
            raise damaged_error(self._name, f"the tensor {name!r:.80} has {rank:,} dimensions")
        shape = tuple(reversed(self.numbers("Q", rank))) or (1,)
        number, start = self.number("I"), self.number("Q")
        if number not in GGML_QUANT_SIZES:
            unknown = f"type {number} (of a newer llama.cpp, or a fork of it)"
            raise unreadable_type_error(self._name, name, _OTHER_TYPES.get(number, unknown))
        kind = GGMLQuantizationType(number)
        block, block_bytes = GGML_QUANT_SIZES[kind]
        if 0 in shape or shape[-1] % block:
            raise damaged_error(
                self._name, f"the {kind.name} tensor {name!r:.80} cannot have the shape {shape}"
            )
        return TensorInfo(name, kind.name, shape, start, math.prod(shape) // block * block_bytes)

    def _check_room(self, nbytes: int) -> None:
        end = self.position + nbytes
        if end > MAX_HEADER_BYTES:
            limit = f"the limit of {MAX_HEADER_BYTES // 2**20} MiB"
            raise damaged_error(self._name, f"its header claims {end:,} bytes, over {limit}")
        if self._size is not None and end > self._size:
            raise self._cut_short()

    def _need(self, nbytes: int) -> None:
        """Make the buffer hold `nbytes` from the current position."""
        if (missing := self._at + nbytes - len(self._buffer)) <= 0:
            return
        self._check_room(nbytes)
        parts = [self._buffer[self._at :]]
        while missing > 0:
            parts.append(part := self._stream.read(_READ_BYTES))
            if not part:
                raise self._cut_short()
            missing -= len(part)
        self._buffer, self._dropped, self._at = b"".join(parts), self.position, 0

    def _cut_short(self) -> ModelError:
        return ModelError(
            f"{self._name} is cut short or damaged: it ends inside its header. Finish the "
            "download, or download the model again."
        )
