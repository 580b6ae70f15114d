"""An adapter's two files, and the tensors in one of them."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from skipstone.checkpoint.peft.config import SAVE_AGAIN
from skipstone.checkpoint.safetensors import SafetensorsSource
from skipstone.checkpoint.stored import StoredTensor
from skipstone.errors import ModelError

if TYPE_CHECKING:
    from numpy.typing import NDArray

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")  # The best first.

_FLOATS = ("BF16", "F16", "F32", "F64")
_MAX_WEIGHT = 1e9  # Sums of products of smaller ones stay finite in float32.


class AdapterFiles(NamedTuple):
    config: Path
    weights: Path

    @classmethod
    def find(cls, folder: Path) -> "AdapterFiles":
        try:
            if folder.is_file():
                what = "llama.cpp's format" if folder.suffix == ".gguf" else "a file"
                raise ModelError(
                    f"{folder} is {what}, but an adapter is a folder in PEFT's format. Name the "
                    f"folder that holds {ADAPTER_CONFIG}."
                )
            if not (folder / ADAPTER_CONFIG).is_file():
                inside = sorted(file.parent for file in folder.glob(f"*/{ADAPTER_CONFIG}"))
                remedy = "Name the folder that PEFT's save_pretrained() wrote."
                if inside:
                    remedy = f"Name one of the adapters inside it, such as {inside[-1]}."
                raise ModelError(f"{folder} has no {ADAPTER_CONFIG}. {remedy}")
            for name in ADAPTER_WEIGHTS:
                if (folder / name).is_file():
                    return cls(folder / ADAPTER_CONFIG, folder / name)
        except OSError as error:
            raise ModelError(f"Cannot read {folder}: {error.strerror}. Check the path.") from error
        raise ModelError(
            f"{folder} has neither {' nor '.join(ADAPTER_WEIGHTS)}. {SAVE_AGAIN} If another tool "
            "than PEFT trained it, convert it to PEFT's format."
        )

    def stamp(self) -> list[tuple[int, ...]]:
        """Changes whenever a file is written or replaced. Empty if one is gone."""
        try:
            stats = [file.stat() for file in self]
        except OSError:
            return []
        return [(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]


class AdapterTensors(SafetensorsSource):
    """Use `stored`, which has the names in the file, and `floats`."""

    def __init__(self, files: AdapterFiles) -> None:
        super().__init__(files.weights, {})
        for name, tensor in self.stored.items():
            if tensor.dtype not in _FLOATS:
                raise ModelError(
                    f"The tensor {name!r:.200} in {files.weights} is stored as {tensor.dtype}. "
                    "Save the adapter in bf16, f16 or f32."
                )
            if 0 in tensor.shape:
                raise ModelError(
                    f"The tensor {name!r:.200} in {files.weights} is empty, as when a model is "
                    "saved while it is sharded. Gather the weights, and save the adapter again."
                )

    @classmethod
    def find_files(cls, folder: Path, with_vision: bool = False) -> list[Path]:
        return [folder]  # The constructor has passed the file itself.

    def floats(self, tensor: StoredTensor) -> "NDArray[Any]":
        """In float32. Refuses NaN, infinity and what is nearly that."""
        import numpy as np

        with np.errstate(all="ignore"):
            values = self.load(tensor).astype(np.float32, copy=False)
        if not np.abs(values).max() < _MAX_WEIGHT:
            raise ModelError(
                f"{tensor.file} holds NaN, infinity or huge numbers, so its training has diverged. "
                "Use an earlier checkpoint."
            )
        return values

    def _read_header(self, file: Path) -> Iterator[tuple[str, StoredTensor]]:
        if file.name != ADAPTER_WEIGHTS[1]:
            yield from super()._read_header(file)
            return
        # Imported here, since few adapters need it and its imports are slow.
        from skipstone.checkpoint.pytorch.file import list_tensors

        with self._reading(file):
            yield from list_tensors(file)

    def _remedy(self, file: Path) -> str:
        return SAVE_AGAIN
