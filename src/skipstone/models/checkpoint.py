"""A Hugging Face checkpoint on disk: its configuration, and its weights a tensor at a time."""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

from safetensors import SafetensorError, safe_open

from skipstone.errors import ModelError
from skipstone.models.files import DOWNLOAD_AGAIN, read_config, read_json, weight_files

if TYPE_CHECKING:
    from numpy.typing import NDArray

DType: TypeAlias = Literal["bf16", "f16", "f32"]

_DTYPES: dict[str, DType] = {"BF16": "bf16", "F16": "f16", "F32": "f32"}
_TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")
_SAMPLES, _SAMPLE_BYTES = 16, 4096


class _Entry(NamedTuple):
    file: Path
    dtype: str
    shape: tuple[int, ...]


class Checkpoint:
    """Opening one checks that every weights file is present and whole, and reads no weights."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        self.config = read_config(self.folder)
        self.generation_config = self._read_generation_config()
        self._files = weight_files(self.folder)
        self._entries: dict[str, _Entry] = {}
        for file in self._files:
            with _open(file) as weights:
                for name in weights.keys():  # noqa: SIM118 (not a mapping)
                    part = weights.get_slice(name)
                    self._entries[name] = _Entry(file, part.get_dtype(), tuple(part.get_shape()))

    @cached_property
    def fingerprint(self) -> str:
        """Changes whenever the configuration or the weights do, without reading them all."""
        return self._digest(times=True)

    @cached_property
    def content_fingerprint(self) -> str:
        """The same for a copy or a new download. It may miss an edit to a few tensors."""
        return self._digest(times=False)

    def _digest(self, times: bool) -> str:
        digest = hashlib.sha256(json.dumps(self.config, sort_keys=True).encode())
        for file in self._files:
            stat = file.stat()
            digest.update(repr((file.name, stat.st_size, times and stat.st_mtime_ns)).encode())
            # A fine-tune has its base's size, and archives and images may fix every file's time.
            with file.open("rb", buffering=0) as stream:
                for index in range(_SAMPLES):
                    stream.seek(stat.st_size * index // _SAMPLES)
                    digest.update(stream.read(_SAMPLE_BYTES))
        return digest.hexdigest()[:32]

    def has(self, name: str) -> bool:
        return name in self._entries

    def require(self, name: str, shape: Sequence[int]) -> None:
        """Raise unless the tensor is there, with this shape and a type that can be read."""
        self.dtype(name)
        entry = self._entry(name)
        if entry.shape != tuple(shape):
            raise ModelError(
                f"The tensor {name} in {entry.file} has the shape {list(entry.shape)}, but "
                f"config.json implies {list(shape)}. Undo any edit to config.json, or download "
                "the model again."
            )

    def dtype(self, name: str) -> DType:
        entry = self._entry(name)
        if entry.dtype not in _DTYPES:
            raise ModelError(
                f"The tensor {name} in {entry.file} is stored as {entry.dtype}. Use the model's "
                "original bf16, f16 or f32 checkpoint: Skipstone quantizes it by itself."
            )
        return _DTYPES[entry.dtype]

    def tensor(self, name: str) -> "NDArray[Any]":
        """A copy of the tensor, in its stored type."""
        if self.dtype(name) == "bf16":
            import ml_dtypes  # noqa: F401 (teaches NumPy the type)
        # The file is mapped while it is open. Opening it for each tensor keeps the pages already
        # read out of resident memory, so that loading never holds the whole checkpoint.
        with _open(self._entry(name).file) as weights:
            tensor: NDArray[Any] = weights.get_tensor(name)
        return tensor

    def integers(self, name: str) -> "NDArray[Any]":
        entry = self._entry(name)
        if entry.dtype not in ("I32", "I64"):
            raise ModelError(
                f"The tensor {name} in {entry.file} is stored as {entry.dtype}, not as integers. "
                f"{DOWNLOAD_AGAIN}"
            )
        with _open(entry.file) as weights:
            tensor: NDArray[Any] = weights.get_tensor(name)
        return tensor

    def _entry(self, name: str) -> _Entry:
        if name not in self._entries:
            raise ModelError(
                f"The checkpoint in {self.folder} has no tensor {name}. {DOWNLOAD_AGAIN}"
            )
        return self._entries[name]

    def _read_generation_config(self) -> dict[str, Any]:
        file = self.folder / "generation_config.json"
        settings = read_json(file) if file.exists() else {}
        for key in _TOKEN_KEYS:
            if settings.get(key) is None and self.config.get(key) is not None:
                settings[key] = self.config[key]
        return settings


@contextmanager
def _open(file: Path) -> Iterator[Any]:
    try:
        # safetensors reports every failure to open as a missing file, so ask the system first.
        file.open("rb").close()
        with safe_open(file, framework="numpy") as weights:
            yield weights
    except SafetensorError as error:
        with file.open("rb") as stream:
            if stream.read(23) == b"version https://git-lfs":
                raise ModelError(
                    f"{file} is a Git LFS pointer, not the weights. Run `git lfs pull` there."
                ) from error
        raise ModelError(
            f"{file} is truncated or damaged ({error}). Delete {file.resolve()} and download "
            "the model again."
        ) from error
    except OSError as error:
        raise ModelError(
            f"Cannot read {file}: {error.strerror or error}. Check its permissions, or download "
            "the model again."
        ) from error
