"""GPTQ: quantizes a linear op's matrices, pushing each rounding error onto the later weights."""

from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np
from numpy.typing import NDArray

import skipstone._core as _core
from skipstone.checkpoint.source import BITS, QuantizedMatrix
from skipstone.graph.ops import LinearOp
from skipstone.graph.values import Tensor
from skipstone.quantize.layout import Layout, pad_to_tile
from skipstone.quantize.smooth import Doubles, gptq_smoothing_gain, random_signs, smoothing_gain
from skipstone.quantize.tensors import FloatMatrix, read_norm

# The Hessian is damped far more than by GPTQ's usual 1%, because the text that a model will see is
# not the text that it was calibrated on.
_SHRINKAGE, _DAMPING = 0.3, 0.15
# An expert may see few tokens or none, and a few rows would pass for a pattern. So every op starts
# as if it had seen this many rows, with the same variance in every direction.
_PRIOR_ROWS = 32
_CHUNK_WEIGHTS = 2**24  # The most that are read at once.
# The first position has a few huge activations, and every later one attends to it. So it counts as
# this many positions.
_FIRST_POSITION_WEIGHT = 25
_BLOCK_ROWS = 1024


class ActivationLog:
    """Each linear op's inputs in calibration. They take gigabytes, so they are kept on disk."""

    def __init__(self, file: IO[bytes], linears: Iterable[LinearOp]) -> None:
        self._file = file
        self.observers = {o.name: _core.Observer(o.source.width, record_rows=True) for o in linears}
        self._first: dict[str, bytes] = {}
        # The offset and length of each piece of an op's rows in the file.
        self._extents: dict[str, list[tuple[int, int]]] = {name: [] for name in self.observers}

    def end_first_position(self) -> None:
        for name, observer in self.observers.items():
            observer.power[:] *= _FIRST_POSITION_WEIGHT
            self._first[name] = observer.take_rows()

    def first_rows(self, op: LinearOp) -> NDArray[np.uint8]:
        rows = np.frombuffer(self._first[op.name], np.uint8)
        return rows.reshape(-1, 2 * op.source.width)

    def spill(self) -> None:
        """Move what the observers have seen to the file."""
        for name, observer in self.observers.items():
            if rows := observer.take_rows():
                self._extents[name].append((self._file.seek(0, 2), len(rows)))
                self._file.write(rows)

    def rows(self, op: LinearOp) -> Iterator[NDArray[np.uint8]]:
        """The other positions' rows, in blocks, in order. All rows are bfloat16, as bytes."""
        row_bytes = 2 * op.source.width
        block_bytes, pending = _BLOCK_ROWS * row_bytes, bytearray()
        for offset, length in self._extents[op.name]:
            self._file.seek(offset)
            pending += self._file.read(length)
            while len(pending) >= block_bytes:
                block, pending = pending, pending[block_bytes:]
                yield np.frombuffer(block, np.uint8, block_bytes).reshape(-1, row_bytes)
        if pending:
            yield np.frombuffer(pending, np.uint8).reshape(-1, row_bytes)


def quantize_linear(
    runtime: _core.Runtime, layout: Layout, log: ActivationLog | None, op: LinearOp
) -> Iterator[QuantizedMatrix]:
    """Yield each projection. They share one gain, since they share one input.

    Without a `log`, the weights are only rotated and rounded.
    """
    tensors, kind, width = layout.checkpoint.tensors, layout.quant_types[op.name], op.source.width
    norm, weight_sumsq = read_norm(tensors, op), np.zeros(width)
    for projection in op.projections:
        for rows in _chunks(projection.weight):
            FloatMatrix(tensors, projection.weight, rows).column_sumsq(weight_sumsq)

    gptq, gain = None, random_signs(width).astype(np.float32)
    if log and op.name in log.observers:  # An untied embedding has no input, and is only rotated.
        input_sumsq = (log.observers[op.name].power + _PRIOR_ROWS) * norm * norm
        smooth = smoothing_gain if kind == "q8" else gptq_smoothing_gain
        gain = (gain * smooth(input_sumsq, weight_sumsq)).astype(np.float32)
        if kind != "q8":
            gptq = _factor_hessian(runtime, log, op, gain * norm)

    factors = np.pad(1 / gain, (0, pad_to_tile(width) - width)).astype(np.float32)
    for weight in (projection.weight for projection in op.projections):
        codes = np.empty((weight.shape[0], pad_to_tile(width) * BITS[kind] // 8), np.uint8)
        scales = np.empty(weight.shape[0], np.float32)
        for rows in _chunks(weight):
            matrix, out = FloatMatrix(tensors, weight, rows), (codes[rows], scales[rows])
            _core.quantize_rows(
                runtime, matrix.bytes, matrix.type, factors, gptq, _core.DType[kind], *out
            )
        yield QuantizedMatrix(kind, codes, scales, gain)


def _chunks(matrix: Tensor) -> list[slice]:
    step = pad_to_tile(_CHUNK_WEIGHTS // matrix.shape[1])
    return [slice(first, first + step) for first in range(0, matrix.shape[0], step)]


def _factor_hessian(
    runtime: _core.Runtime, log: ActivationLog, op: LinearOp, gain: Doubles
) -> _core.Gptq:
    depth = pad_to_tile(op.source.width)
    hessian = np.zeros((depth, depth), np.float32)
    _core.add_hessian(runtime, log.first_rows(op), _core.DType.bf16, hessian)
    hessian *= _FIRST_POSITION_WEIGHT
    hessian[np.diag_indices(depth)] += _PRIOR_ROWS
    for rows in log.rows(op):
        _core.add_hessian(runtime, rows, _core.DType.bf16, hessian)
    return _core.Gptq(runtime, hessian, gain.astype(np.float32), _SHRINKAGE, _DAMPING)
