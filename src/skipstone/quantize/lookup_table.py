"""A table in which tokens are only looked up, such as Gemma 4's per-layer embeddings.

It can be larger than all the other weights together. So it is packed a chunk at a time, and each
token's bytes lie together, so that only the tokens in use take memory.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

import skipstone._core as _core
from skipstone.checkpoint.quantized import stored_tensors
from skipstone.checkpoint.source import BITS, QUANT_TYPES, QuantizedMatrix, QuantType, TensorSource
from skipstone.graph.values import Tensor
from skipstone.quantize.smooth import random_signs
from skipstone.quantize.tensors import FloatMatrix
from skipstone.storage.safetensors import TensorSpec
from skipstone.types import Quantization

_CHUNK_WEIGHTS = 2**24
_QUANT_TYPES: dict[Quantization, QuantType] = {"q4": "q6", "q6": "q8"}


class LookupTable:
    """Holds the checkpoint's floats, or else the three arrays of a `QuantizedMatrix`."""

    def __init__(
        self, tensors: TensorSource, tensor: Tensor, quantization: Quantization, row_major: bool
    ) -> None:
        """The arguments are the `Layout`'s, and the table gets the type of its embedding."""
        self._tensors, self.tensor = tensors, tensor
        self._stored_type = QUANT_TYPES.get(tensors.encoding(tensor))
        self.quant_type = self._stored_type or _QUANT_TYPES.get(quantization)
        if quantization == "q8" and (row_major or tensors.converted_type(tensor)):
            self.quant_type = self._stored_type or "q8"
        rows, columns = tensor.shape
        if self.quant_type:
            self.specs = stored_tensors(tensor, self.quant_type)
        else:
            row_bytes = columns * BITS[tensors.dtype(tensor)] // 8
            self.specs = {tensor.name: TensorSpec("U8", (rows, row_bytes))}
        self.nbytes = sum(spec.nbytes for spec in self.specs.values())

    def pack(self, runtime: _core.Runtime) -> Iterator[tuple[str, NDArray[Any]]]:
        """Yield the arrays in order. The first comes in chunks of rows, each under its name."""
        step = max(1, _CHUNK_WEIGHTS // self.tensor.shape[1])
        chunks = [slice(first, first + step) for first in range(0, self.tensor.shape[0], step)]
        if not self.quant_type:
            yield from ((self.tensor.name, self._read_floats(rows).bytes) for rows in chunks)
            return
        (codes_name, scales_name, gain_name), scales = self.specs, []
        for rows in chunks:
            matrix = self._quantize(runtime, self.quant_type, rows)
            scales.append(matrix.scales)
            yield codes_name, matrix.codes
        yield scales_name, np.concatenate(scales)
        yield gain_name, matrix.gain

    def _read_floats(self, rows: slice) -> FloatMatrix:
        matrix = FloatMatrix(self._tensors, self.tensor, rows)
        matrix.column_sumsq()  # Refuses NaN and infinity.
        return matrix

    def _quantize(self, runtime: _core.Runtime, kind: QuantType, rows: slice) -> QuantizedMatrix:
        """The rows are only rotated: there is no input to smooth them against."""
        if self._stored_type:
            return next(self._tensors.read_quantized([self.tensor], rows))
        matrix, row_bytes = self._read_floats(rows), next(iter(self.specs.values())).shape[1]
        codes = np.empty((len(matrix.bytes), row_bytes), np.uint8)
        scales = np.empty(len(codes), np.float32)
        signs = random_signs(self.tensor.shape[1]).astype(np.float32)
        factors = np.pad(signs, (0, -len(signs) % _core.TILE))
        _core.quantize_rows(
            runtime, matrix.bytes, matrix.type, factors, None, _core.DType[kind], codes, scales
        )
        return QuantizedMatrix(kind, codes, scales, signs)
