"""Texts and vectors, as the embedding routes have them on the wire."""

import base64
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, cast

import msgspec
import numpy as np

from skipstone.backends.protocol import Floats
from skipstone.errors import RequestError
from skipstone.pooling.requests import Text
from skipstone.protocols.pooling.base import check_count

# A text, its token ids, or a list of either.
Inputs: TypeAlias = str | list[str | int | list[int]]
EmbedDtype: TypeAlias = Literal["float32", "float16", "bfloat16", "fp8_e4m3", "fp8_e5m2"]

_NUMPY_NAMES = {"fp8_e4m3": "float8_e4m3fn", "fp8_e5m2": "float8_e5m2"}


def read_inputs(field: str, inputs: Inputs) -> Sequence[Text]:
    if isinstance(inputs, str):
        return [inputs]
    if not inputs:
        raise RequestError(f"`{field}` is empty. Send a text, or a list of texts.", field)
    numbers = sum(isinstance(each, int) for each in inputs)
    if numbers == len(inputs):
        return [cast(list[int], inputs)]
    if numbers:
        raise RequestError(
            f"`{field}` has token ids beside texts. Put each text's ids in a list.", field
        )
    check_count(field, len(inputs))
    return cast(list[Text], inputs)


def as_numbers(vectors: Floats) -> list[Any]:
    """Each vector as JSON, whose numbers are exactly its float32s even when read as doubles.

    Encoding a row at a time keeps the Python floats few, and lets other threads have the GIL.
    """
    return [msgspec.Raw(msgspec.json.encode(vector.tolist())) for vector in vectors]


def as_base64(vectors: Floats, dtype: EmbedDtype, big_endian: bool) -> list[str]:
    if dtype != "float32":
        import ml_dtypes  # noqa: F401  It gives NumPy the names of the narrow types.

        vectors = vectors.astype(_NUMPY_NAMES.get(dtype, dtype))
    size = vectors.itemsize
    words = np.ascontiguousarray(vectors.view(f"u{size}"), f"{'>' if big_endian else '<'}u{size}")
    return [base64.b64encode(row).decode() for row in words]
