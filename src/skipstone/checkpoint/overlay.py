"""A source's tensors, and some more that are in memory: from other files, or in another shape."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skipstone.checkpoint.source import Encoding, TensorSource
from skipstone.errors import ModelError
from skipstone.graph.values import Tensor


class OverlaySource(TensorSource):
    """An array hides any tensor of its name, and is read as float32."""

    MARKERS = ()

    def __init__(self, source: TensorSource, arrays: Mapping[str, NDArray[Any]]) -> None:
        self.folder, self.files, self._source = source.folder, source.files, source
        self._arrays = {name: np.ascontiguousarray(a, np.float32) for name, a in arrays.items()}

    @staticmethod
    def find_files(folder: Path, with_vision: bool = False) -> list[Path]:
        raise NotImplementedError("no folder is in this format")

    def digests(self) -> dict[str, str]:
        return {name: hashlib.sha256(a.data).hexdigest() for name, a in self._arrays.items()}

    def has(self, name: str) -> bool:
        return name in self._arrays or self._source.has(name)

    def shape(self, name: str) -> tuple[int, ...]:
        return self._arrays[name].shape if name in self._arrays else self._source.shape(name)

    def encoding(self, tensor: Tensor) -> Encoding:
        name, shape = tensor.source.name, tensor.source.shape
        if name not in self._arrays:
            return self._source.encoding(tensor)
        if self.shape(name) != shape:
            raise ModelError(
                f"The tensor {name} of {self.folder} has the shape {list(self.shape(name))}, but "
                f"its configuration implies {list(shape)}. Undo any edit to that, or download the "
                "model again."
            )
        return "f32"

    def read(self, tensor: Tensor, rows: slice = slice(None)) -> NDArray[Any]:
        if (values := self._arrays.get((view := tensor.source).name)) is None:
            return self._source.read(tensor, rows)
        values = values if view.rows is None else values[list(view.rows)]
        return values[rows] + np.float32(view.offset)

    def read_integers(self, name: str) -> NDArray[Any]:
        return self._source.read_integers(name)
