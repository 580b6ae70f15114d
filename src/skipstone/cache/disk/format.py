"""The names and the contents of the prefix cache's files. docs/formats.md describes them."""

import hashlib
import json
import re
import struct
import zlib
from collections.abc import Sequence
from io import BufferedIOBase
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from skipstone.cache.images import MIN_IMAGE_KEY
from skipstone.types import CacheKey

Bytes: TypeAlias = NDArray[np.uint8]

# Raise it whenever the kernels would give a page or a snapshot other bytes. It enters every name.
FORMAT_VERSION = 1
_MAGIC = b"SKIPSTKV"
_HEADER = struct.Struct("<8sI32sQI")  # Magic, version, digest, and the data's length and CRC-32.
HEADER_BYTES = _HEADER.size

# The same in every version, so that each evicts the files that the others left.
FILE_NAME = re.compile(r"[0-9a-f]{64}-(?P<depth>[0-9]{1,9})\.(?:page|snapshot)")


class Name(NamedTuple):
    """Stands for a model, a cache key and all the tokens up to the end of a page."""

    digest: bytes
    depth: int  # How many pages those tokens fill.
    kind: Literal["page", "snapshot"] = "page"

    @property
    def file_name(self) -> str:
        return f"{self.digest.hex()}-{self.depth}.{self.kind}"

    def next_page(self, tokens: Sequence[int]) -> "Name":
        packed = b"".join(map(_pack_token, tokens))
        return Name(hashlib.sha256(self.digest + packed).digest(), self.depth + 1)

    def snapshot(self) -> "Name":
        """Of the recurrent state at this page's end, or of its window page."""
        return Name(hashlib.sha256(self.digest + b"snapshot").digest(), self.depth, "snapshot")


def _pack_token(token: int) -> bytes:
    """An image's key is its digest, after four bytes that no token id has."""
    if token < MIN_IMAGE_KEY:
        return token.to_bytes(4, "little")
    return b"\xff" * 4 + (token - MIN_IMAGE_KEY).to_bytes(32)


def root_name(model_digest: str, key: CacheKey) -> Name:
    """What precedes a sequence's first page. It has no file."""
    # The key's later fields count only where they are set, so that a new one keeps stored names.
    described = json.dumps([FORMAT_VERSION, model_digest, key.salt, *filter(None, key[1:])])
    return Name(hashlib.sha256(described.encode()).digest(), 0)


def encode_header(name: Name, data: Bytes) -> bytes:
    return _HEADER.pack(_MAGIC, FORMAT_VERSION, name.digest, data.size, zlib.crc32(data.data))


def read_into(file: BufferedIOBase, name: Name, data: Bytes) -> bool:
    """Whether the file is exactly what was written for `name`. If not, `data` holds rubbish.

    Nothing in a file is parsed: the header that its data calls for is compared with its own.
    """
    header = file.read(HEADER_BYTES)
    whole = file.readinto(data.data) == data.size and not file.read(1)
    return whole and header == encode_header(name, data)
