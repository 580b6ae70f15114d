"""The tensors of a GGUF model, named and ordered as in the checkpoint that it was made from."""

import math
from dataclasses import replace
from decimal import Context, Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Any

from skipstone.checkpoint.blocks import BlockFormat, BlockMatrix
from skipstone.checkpoint.derived import Marker, marker_name, read_marker
from skipstone.checkpoint.files import DOWNLOAD_AGAIN, read_json
from skipstone.checkpoint.fingerprint import fingerprint
from skipstone.checkpoint.gguf.config import FORMAT
from skipstone.checkpoint.gguf.header import TensorInfo, damaged_error
from skipstone.checkpoint.gguf.mapping import Stored, map_tensors
from skipstone.checkpoint.gguf.shards import open_file
from skipstone.checkpoint.gguf.unpack import BLOCK_TYPES, unpack
from skipstone.checkpoint.source import FLOAT_TYPES, Encoding, TensorSource
from skipstone.errors import ModelError
from skipstone.graph.values import Tensor
from skipstone.storage.safetensors import TensorSpec

if TYPE_CHECKING:
    from numpy.typing import NDArray

# In the derived folder: the header's list of tensors, so that no later start reads a header.
TENSOR_LIST = "tensors.json"
FILE_TYPE_KEY = "gguf_file_type"  # In its config.json: such as "Q4_K_M".
_DEQUANTIZE_WEIGHTS = 2**22  # At a time, since the `gguf` package makes several copies.


class GgufSource(TensorSource):
    MARKERS = (marker_name(FORMAT),)

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        super().__init__(folder, config)
        marker = _marker(folder)
        self._name = marker.name
        if fingerprint(None, self.files) != marker.fingerprint:
            raise ModelError(f"{self._name} has changed since it was read. Load it again by name.")
        listed = read_json(folder / TENSOR_LIST, f"Delete {folder}, which will be made again.")
        infos = (
            TensorInfo(name, kind, tuple(shape), *place)
            for name, (kind, shape, *place) in listed.items()
        )
        self._stored = map_tensors(config, infos, self._name)
        if any(kind.lower() not in FLOAT_TYPES for kind, *_ in listed.values()):
            self.quantization_name = config[FILE_TYPE_KEY]

    @staticmethod
    def find_files(folder: Path, with_vision: bool = False) -> list[Path]:
        for file in (files := _marker(folder).inputs):
            with open_file(file):
                pass
        return files

    def has(self, name: str) -> bool:
        return name in self._stored

    def shape(self, name: str) -> tuple[int, ...]:
        return self._find(name).shape

    def encoding(self, tensor: Tensor) -> Encoding:
        """A quantized tensor counts as f32, in which `read` gives it."""
        stored = self._checked(tensor)
        if stored.added or stored.negative_exp:
            return "f32"
        return FLOAT_TYPES.get(stored.info.type.lower(), "f32")

    def read(self, tensor: Tensor, rows: slice = slice(None)) -> "NDArray[Any]":
        import numpy as np

        stored, offset = self._checked(tensor), tensor.source.offset
        data = self._read_rows(tensor, rows)
        values = _to_floats(data, stored.info.type, math.prod(stored.shape[1:]))
        values = _reorder(values, stored).reshape(len(data), *stored.shape[1:])
        if stored.negative_exp:
            values = np.array([_log(-value) for value in values.ravel().tolist()], np.float32)
        if offset or stored.added:  # They cancel exactly for a norm that is used with 1 added.
            values = values.astype(np.float32) + np.float32(offset - stored.added)
        return values

    def read_integers(self, name: str) -> "NDArray[Any]":
        raise ModelError(f"{self._name} has no tensor of integers {name}. Choose another model.")

    def block_format(self, tensor: Tensor) -> BlockFormat | None:
        stored = self._checked(tensor)
        if stored.info.type not in BLOCK_TYPES or stored.added or tensor.source.offset:
            return None
        form = BLOCK_TYPES[stored.info.type].format
        if stored.column_runs is None:
            return form
        # The runs cut superblocks into smaller ones, which repeat their scales.
        superblock = math.gcd(form.superblock, stored.shape[1] // len(stored.column_runs))
        return None if superblock % form.group else replace(form, superblock=superblock)

    def read_blocks(self, tensor: Tensor, rows: slice = slice(None)) -> BlockMatrix:
        stored, form = self._checked(tensor), self.block_format(tensor)
        assert form is not None
        matrix = unpack(stored.info.type, self._read_rows(tensor, rows), stored.shape[1])
        if stored.column_runs is None:
            return matrix
        repeats = matrix.format.superblock // form.superblock
        mins = None if matrix.min_scales is None else matrix.min_scales.repeat(repeats, axis=1)
        matrix = matrix._replace(scales=matrix.scales.repeat(repeats, axis=1), min_scales=mins)
        parts: list[Any] = [part if part is None else _reorder(part, stored) for part in matrix[1:]]
        return BlockMatrix(form, *parts)

    def converted_type(self, tensor: Tensor) -> str | None:
        kind = self._checked(tensor).info.type
        return None if kind.lower() in FLOAT_TYPES or self.block_format(tensor) else kind

    def _find(self, name: str) -> Stored:
        if name not in self._stored:
            raise ModelError(f"{self._name} has no tensor for {name}. {DOWNLOAD_AGAIN}")
        return self._stored[name]

    def _checked(self, tensor: Tensor) -> Stored:
        stored, shape = self._find(tensor.source.name), tensor.source.shape
        info = stored.info
        if stored.shape != shape:
            how = f"{info.name!r} gives the shape {list(stored.shape)}, not the {list(shape)}"
            raise damaged_error(self._name, f"{how} that its settings imply")
        if len(shape) != 2 and info.type.lower() not in FLOAT_TYPES:
            raise damaged_error(self._name, f"{info.name!r} is quantized, and is not a matrix")
        return stored

    def _read_rows(self, tensor: Tensor, rows: slice) -> "NDArray[Any]":
        """Each row's bytes. Read, not mapped: mapped pages would count beside their copy."""
        import numpy as np

        view = tensor.source
        stored = self._stored[view.name]
        info = stored.info
        wanted = (range(view.shape[0]) if view.rows is None else view.rows)[rows]
        if stored.order is not None:
            wanted = [stored.order(row) for row in wanted]
        first, last = min(wanted, default=0), max(wanted, default=-1)
        row_bytes = info.nbytes * math.prod(stored.shape[1:]) // math.prod(info.shape)
        data = np.empty((last + 1 - first, row_bytes), np.uint8)
        with open_file(self.files[info.shard]) as stream:
            stream.seek(info.start + (stored.first + first) * row_bytes)
            if stream.readinto(data.reshape(-1).data) != data.nbytes:  # type: ignore[attr-defined]
                raise damaged_error(self._name, f"it ends before {info.name!r} does")
        return data if wanted == range(first, last + 1) else data[[row - first for row in wanted]]


def _marker(folder: Path) -> Marker:
    if marker := read_marker(folder):
        return marker
    raise ModelError(f"{folder} is not a folder that Skipstone made here. Name the GGUF file.")


def _to_floats(data: "NDArray[Any]", kind: str, inputs: int) -> "NDArray[Any]":
    import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16)
    import numpy as np

    if kind.lower() in FLOAT_TYPES:
        return data.view(TensorSpec(kind, ()).numpy_type)
    import gguf

    values, step = np.empty((len(data), inputs), np.float32), max(1, _DEQUANTIZE_WEIGHTS // inputs)
    with np.errstate(all="ignore"):  # What is not finite is refused as it is packed.
        for start in range(0, len(data), step):
            some = slice(start, start + step)
            values[some] = gguf.dequantize(data[some], gguf.GGMLQuantizationType[kind])
    return values


def _reorder(array: "NDArray[Any]", stored: Stored) -> "NDArray[Any]":
    """Put back the columns of a matrix, or of any array that has a part for each run of them."""
    if stored.column_runs is None:
        return array
    count = len(stored.column_runs)
    runs = array.reshape(len(array), count, array.shape[1] // count)
    return runs.take(stored.column_runs, axis=1).reshape(array.shape)


def _log(value: float) -> float:
    """The same on every machine, as libm's is not. A 0 is what `exp` rounded down to."""
    return float(Context(prec=25).ln(Decimal(value or 1e-45))) if value >= 0 else math.nan
