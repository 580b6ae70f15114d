"""A Hugging Face checkpoint on disk: its configuration, and its weights a tensor at a time."""

import hashlib
import json
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

from safetensors import SafetensorError, safe_open

from skipstone.checkpoint.files import (
    DOWNLOAD_AGAIN,
    QUANTIZE_AGAIN,
    QUANTIZED_WEIGHTS,
    is_quantized,
    read_config,
    read_json,
    weight_files,
)
from skipstone.checkpoint.multimodal import is_multimodal, text_config, text_name
from skipstone.checkpoint.quantized import Manifest, RoundedMatrices, stored_name
from skipstone.errors import ModelError
from skipstone.graph.values import Tensor

if TYPE_CHECKING:
    from numpy.typing import NDArray

DType: TypeAlias = Literal["bf16", "f16", "f32"]

_DTYPES: dict[str, DType] = {"BF16": "bf16", "F16": "f16", "F32": "f32"}
_NUMPY = {"BF16": "bfloat16", "F16": "<f2", "F32": "<f4", "I32": "<i4", "I64": "<i8", "U8": "u1"}
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_MOST_STACKED = 2**17
_TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")
_SAMPLES, _SAMPLE_BYTES = 16, 4096


class _Entry(NamedTuple):
    file: Path
    dtype: str
    shape: tuple[int, ...]
    start: int  # Of its bytes in the file.


class Checkpoint:
    """Opening one checks that every weights file is present and whole, and reads no weights."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        self.config = read_config(self.folder)
        self.generation_config = self._read_generation_config()
        # First, since a newer version may hold its weights in another way.
        manifest = Manifest(self.folder) if is_quantized(self.folder) else None
        self._files = weight_files(self.folder)
        self._entries: dict[str, _Entry] = {}
        for file in self._files:
            self._entries |= _read_entries(file)
        self.quantization = manifest.quantization if manifest else None
        self.quantized = _rounded_matrices(manifest, self._entries) if manifest else None
        self._entries |= dict(_unstacked_experts(self._entries))
        # Also without a wrapper: a text part that is saved alone keeps the names it was read by.
        self._entries = {text_name(name): entry for name, entry in self._entries.items()}
        # The wrapper may tie the two though its text part does not.
        tied = is_multimodal(self.config) and self.config.get("tie_word_embeddings")
        if tied and self.has(_EMBEDDING):
            self._entries.setdefault(_HEAD, self._entries[_EMBEDDING])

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

    def require_all(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if stored := self._holding(tensor):
                stored.require(stored_name(tensor), tensor.shape)
            else:
                self.require(tensor.source.name, tensor.source.shape)

    def _holding(self, tensor: str | Tensor) -> RoundedMatrices | None:
        """Those of a quantized model, if this is one of them."""
        if self.quantized is None:
            return None
        name = tensor if isinstance(tensor, str) else stored_name(tensor)
        return self.quantized if self.quantized.codes(name) else None

    def dtype(self, tensor: str | Tensor) -> DType:
        """The type of its values as they are read."""
        if self._holding(tensor):
            return "f32"
        if isinstance(tensor, Tensor):
            stored = self.dtype(tensor.source.name)
            return "f32" if tensor.source.offset else stored
        entry = self._entry(tensor)
        if entry.dtype not in _DTYPES:
            raise ModelError(
                f"The tensor {tensor} in {entry.file} is stored as {entry.dtype}. Use the model's "
                "original bf16, f16 or f32 checkpoint: Skipstone quantizes it by itself."
            )
        return _DTYPES[entry.dtype]

    def read(self, tensor: Tensor, part: slice = slice(None)) -> "NDArray[Any]":
        """The values of a tensor or a view, or of a run of its rows. Only here are views made."""
        if stored := self._holding(tensor):
            return stored.restore(stored_name(tensor), part)
        view = tensor.source
        self.require(view.name, view.shape)
        length, *row_shape = view.shape
        rows = (range(length) if view.rows is None else view.rows)[part]
        if isinstance(rows, range) and rows.step == 1:
            first, count, order = rows.start, len(rows), None
        else:
            first = min(rows, default=0)
            count, order = max(rows, default=-1) + 1 - first, [row - first for row in rows]
        skipped = first * math.prod(row_shape)
        values = _read_values(self._entry(view.name), skipped, (count, *row_shape))
        if order is not None:
            values = values[order]
        return values.astype("float32") + view.offset if view.offset else values

    def tensor(self, name: str) -> "NDArray[Any]":
        """A copy of a stored tensor, in its stored type. Codes come back as float32."""
        if stored := self._holding(name):
            return stored.restore(name)
        self.dtype(name)
        entry = self._entry(name)
        return _read_values(entry, 0, entry.shape)

    def integers(self, name: str) -> "NDArray[Any]":
        entry = self._entry(name)
        if entry.dtype not in ("I32", "I64"):
            raise ModelError(
                f"The tensor {name} in {entry.file} is stored as {entry.dtype}, not as integers. "
                f"{DOWNLOAD_AGAIN}"
            )
        return _read_values(entry, 0, entry.shape)

    def _entry(self, name: str) -> _Entry:
        if name not in self._entries:
            raise ModelError(
                f"The checkpoint in {self.folder} has no tensor {name}. {DOWNLOAD_AGAIN}"
            )
        return self._entries[name]

    def _read_generation_config(self) -> dict[str, Any]:
        file = self.folder / "generation_config.json"
        settings = read_json(file) if file.exists() else {}
        for config in (self.config, text_config(self.config)):
            for key in _TOKEN_KEYS:
                if settings.get(key) is None and config.get(key) is not None:
                    settings[key] = config[key]
        return settings


def _read_entries(file: Path) -> dict[str, _Entry]:
    # safetensors checks the header against the file, but does not tell where a tensor lies. It
    # also reports every failure to open as a missing file, so the system is asked first.
    with _explained(file), file.open("rb") as stream, safe_open(file, framework="numpy"):
        length = int.from_bytes(stream.read(8), "little")
        header = json.loads(stream.read(length))
    return {
        name: _Entry(file, one["dtype"], tuple(one["shape"]), 8 + length + one["data_offsets"][0])
        for name, one in header.items()
        if name != "__metadata__"
    }


def _rounded_matrices(manifest: Manifest, entries: dict[str, _Entry]) -> RoundedMatrices:
    held = {name: (entry.dtype, entry.shape) for name, entry in entries.items()}
    return RoundedMatrices(
        manifest, held, lambda name: _read_values(entries[name], 0, entries[name].shape)
    )


def _unstacked_experts(entries: dict[str, _Entry]) -> Iterator[tuple[str, _Entry]]:
    """Experts that are stored as stacks, under the names that they have when stored apart."""
    for name, stack in entries.items():
        owner, _, last = name.rpartition(".")
        parts = _STACKS.get(last) if owner.endswith(".experts") else None
        if not parts or len(stack.shape) != 3 or 0 in stack.shape or stack.dtype not in _DTYPES:
            continue
        count, rows, columns = stack.shape
        if rows % len(parts) or count > _MOST_STACKED:
            continue
        shape = (rows // len(parts), columns)
        size = math.prod(shape) * (4 if stack.dtype == "F32" else 2)
        for place, (expert, part) in enumerate(product(range(count), parts)):
            entry = _Entry(stack.file, stack.dtype, shape, stack.start + place * size)
            yield f"{owner}.{expert}.{part}.weight", entry


def _read_values(entry: _Entry, skipped: int, shape: tuple[int, ...]) -> "NDArray[Any]":
    """Read, not mapped: mapped pages would count as resident memory beside their copy."""
    import numpy as np

    if entry.dtype == "BF16":
        import ml_dtypes  # noqa: F401 (teaches NumPy the type)
    values = np.empty(shape, _NUMPY[entry.dtype])
    with _explained(entry.file), entry.file.open("rb") as stream:
        stream.seek(entry.start + skipped * values.itemsize)
        if stream.readinto(values.reshape(-1).view(np.uint8).data) != values.nbytes:
            raise SafetensorError("it ends before its last tensor does")
    return values


@contextmanager
def _explained(file: Path) -> Iterator[None]:
    try:
        yield
    except SafetensorError as error:
        with file.open("rb") as stream:
            if stream.read(23) == b"version https://git-lfs":
                raise ModelError(
                    f"{file} is a Git LFS pointer, not the weights. Run `git lfs pull` there."
                ) from error
        if file.name == QUANTIZED_WEIGHTS:
            raise ModelError(
                f"{file} is truncated or damaged ({error}). {QUANTIZE_AGAIN}"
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
