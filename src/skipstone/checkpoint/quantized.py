"""Reads the folder that `skipstone quantize` writes. docs/formats.md defines it.

The folder is users' data, so nothing here may follow the kernels' layout or the planner's names.
"""

import hashlib
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

from skipstone.checkpoint.files import MANIFEST, QUANTIZE_AGAIN, QUANTIZED_WEIGHTS, read_json
from skipstone.errors import ModelError
from skipstone.graph.values import Tensor

if TYPE_CHECKING:
    from numpy.typing import NDArray

VERSION_KEY, VERSION = "skipstone_quantized_version", 1

Codes: TypeAlias = Literal["q4", "q6", "q8"]
BITS: dict[Codes, int] = {"q4": 4, "q6": 6, "q8": 8}
# A safetensors type and a shape.
Form: TypeAlias = tuple[str, tuple[int, ...]]

_PADDING = 64


class Rounded(NamedTuple):
    """A matrix whose row i is rotate(scales[i] * codes[i]) * gain."""

    type: Codes
    codes: "NDArray[Any]"
    scales: "NDArray[Any]"
    gain: "NDArray[Any]"


def stored_name(tensor: Tensor) -> str:
    """The original tensor's name, and which part of it this is."""
    view, name = tensor.source, tensor.source.name
    if view.rows is None:
        return name
    rows = list(view.rows)
    if rows == list(range(rows[0], rows[0] + len(rows))):
        return f"{name}[{rows[0]}:{rows[-1] + 1}]"
    return f"{name}[#{hashlib.sha256(','.join(map(str, rows)).encode()).hexdigest()[:8]}]"


def forms(name: str, shape: tuple[int, ...], codes: Codes) -> dict[str, Form]:
    """The tensors that hold one matrix, in the order of `Rounded`."""
    rows, columns = shape
    row_bytes = -(-columns // _PADDING) * _PADDING * BITS[codes] // 8
    return {
        f"{name}/{codes}": ("U8", (rows, row_bytes)),
        f"{name}/scales": ("F32", (rows,)),
        f"{name}/gain": ("F32", (columns,)),
    }


class Manifest:
    def __init__(self, folder: Path) -> None:
        file, self.weights = folder / MANIFEST, folder / QUANTIZED_WEIGHTS
        fields = read_json(file, QUANTIZE_AGAIN)
        version = fields.get(VERSION_KEY)
        if type(version) is int and version > VERSION:
            raise ModelError(
                f"{folder} was written by a newer Skipstone, in version {version} of its format. "
                "Upgrade, or quantize the model again."
            )
        quantization, digest = fields.get("quantization"), fields.get("sha256")
        checks = {
            VERSION_KEY: type(version) is int and version == VERSION,
            "quantization": quantization in list(BITS),
            "sha256": isinstance(digest, str) and re.fullmatch("[0-9a-f]{64}", digest),
        }
        for key, valid in checks.items():
            if not valid:
                raise ModelError(f"{file} is damaged: it has no valid {key}. {QUANTIZE_AGAIN}")
        self.quantization: Codes = fields["quantization"]
        self._sha256: str = fields["sha256"]

    def verify(self) -> None:
        """Reads all the weights, so it is done when they are packed, and not on every start."""
        try:
            with self.weights.open("rb") as stream:
                digest = hashlib.file_digest(stream, "sha256").hexdigest()
        except OSError as error:
            raise ModelError(
                f"Cannot read {self.weights}: {error.strerror}. {QUANTIZE_AGAIN}"
            ) from error
        if digest != self._sha256:
            raise self.damaged(f"it does not have the checksum that {MANIFEST} gives")

    def damaged(self, how: str) -> ModelError:
        return ModelError(f"{self.weights} is damaged: {how}. {QUANTIZE_AGAIN}")


class RoundedMatrices:
    """The matrices that a folder holds as codes. Its other tensors are as in the original."""

    def __init__(
        self, manifest: Manifest, held: Mapping[str, Form], read: Callable[[str], "NDArray[Any]"]
    ) -> None:
        self.manifest, self._held, self._read = manifest, held, read

    def codes(self, name: str) -> Codes | None:
        return next((codes for codes in BITS if f"{name}/{codes}" in self._held), None)

    def require(self, name: str, shape: tuple[int, ...]) -> None:
        codes = self.codes(name)
        if codes is None or len(shape) != 2:
            raise self.manifest.damaged(f"it has no codes that fit {name}")
        for part, form in forms(name, shape, codes).items():
            if self._held.get(part) != form:
                raise ModelError(
                    f"{part} in {self.manifest.weights} is not {form[0]} {list(form[1])}, as "
                    "config.json implies. Undo any edit to config.json, if there was one. "
                    f"{QUANTIZE_AGAIN}"
                )

    def read(self, name: str) -> Rounded:
        import numpy as np

        vectors = (self._held.get(f"{name}/{part}", ("", ())) for part in ("scales", "gain"))
        shape = tuple(size for _, sizes in vectors for size in sizes)
        self.require(name, shape)
        codes = self.codes(name)
        assert codes
        rounded = Rounded(codes, *map(self._read, forms(name, shape, codes)))
        if 0 in shape or not (
            np.isfinite(rounded.scales).all() and np.isfinite(rounded.gain).all()
        ):
            raise self.manifest.damaged(f"the scales or the gain of {name} are not finite numbers")
        return rounded

    def restore(self, name: str, part: slice = slice(None)) -> "NDArray[Any]":
        """The weights that the codes stand for, in float32."""
        import skipstone._core as _core

        kind, codes, scales, gain = self.read(name)
        return _core.restore_rows(codes[part].copy(), _core.DType[kind], scales[part].copy(), gain)
