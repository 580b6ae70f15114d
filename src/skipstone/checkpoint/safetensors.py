"""Hugging Face's format: float tensors in one safetensors file, or in shards with an index."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from skipstone.checkpoint.experts import unstack_experts
from skipstone.checkpoint.files import CONFIG, DOWNLOAD_AGAIN, missing_from_folder, read_json
from skipstone.checkpoint.multimodal import is_multimodal, is_vision_tensor, text_name
from skipstone.checkpoint.source import FLOAT_TYPES, Encoding, TensorSource
from skipstone.checkpoint.stored import StoredTensor
from skipstone.errors import ModelError
from skipstone.graph.values import Tensor

if TYPE_CHECKING:
    from numpy.typing import NDArray

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"

_EMBEDDING, _LM_HEAD = "model.embed_tokens.weight", "lm_head.weight"


class SafetensorsSource(TensorSource):
    MARKERS = (WEIGHTS, INDEX)

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        super().__init__(folder, config)
        entries = {name: entry for file in self.files for name, entry in self._read_header(file)}
        entries |= dict(unstack_experts(entries, config.get("model_type")))
        # Not only for multimodal configs: a text model that was saved alone keeps the prefixes.
        self._entries = {text_name(name): entry for name, entry in entries.items()}
        # A multimodal config may tie the LM head although its text_config does not.
        tied = is_multimodal(config) and config.get("tie_word_embeddings")
        if tied and _EMBEDDING in self._entries:
            self._entries.setdefault(_LM_HEAD, self._entries[_EMBEDDING])

    @staticmethod
    def find_files(folder: Path, with_vision: bool = False) -> list[Path]:
        if (folder / WEIGHTS).is_file():  # A single file wins over an index.
            return [folder / WEIGHTS]
        if not (folder / INDEX).is_file():
            raise missing_from_folder(folder, WEIGHTS)
        shards = [folder / name for name in shard_names(folder / INDEX, with_vision)]
        for shard in shards:
            if not shard.is_file():
                raise ModelError(f"{shard} is missing, though {INDEX} lists it. {DOWNLOAD_AGAIN}")
        return shards

    def has(self, name: str) -> bool:
        return name in self._entries

    def shape(self, name: str) -> tuple[int, ...]:
        return self._entry(name).shape

    def encoding(self, tensor: Tensor) -> Encoding:
        name, shape = tensor.source.name, tensor.source.shape
        entry = self._entry(name)
        if entry.dtype.lower() not in FLOAT_TYPES:
            raise ModelError(
                f"The tensor {name} in {entry.file} is stored as {entry.dtype}. Use the model's "
                "original bf16, f16 or f32 checkpoint: Skipstone quantizes it by itself."
            )
        if entry.shape != shape:
            raise ModelError(
                f"The tensor {name} in {entry.file} has the shape {list(entry.shape)}, but "
                f"config.json implies {list(shape)}. Undo any edit to config.json, or download "
                "the model again."
            )
        return FLOAT_TYPES[entry.dtype.lower()]

    def read(self, tensor: Tensor, rows: slice = slice(None)) -> "NDArray[Any]":
        self.encoding(tensor)
        view = tensor.source
        wanted = (range(view.shape[0]) if view.rows is None else view.rows)[rows]
        first, last = min(wanted, default=0), max(wanted, default=-1)
        values = self._load(self._entries[view.name].rows(range(first, last + 1)))
        if wanted != range(first, last + 1):
            values = values[[row - first for row in wanted]]
        return values.astype("float32") + view.offset if view.offset else values

    def read_integers(self, name: str) -> "NDArray[Any]":
        entry = self._entry(name)
        if entry.dtype not in ("I32", "I64"):
            raise ModelError(
                f"The tensor {name} in {entry.file} is stored as {entry.dtype}, not as integers. "
                f"{DOWNLOAD_AGAIN}"
            )
        return self._load(entry)

    def _entry(self, name: str) -> StoredTensor:
        if name not in self._entries:
            raise ModelError(
                f"The checkpoint in {self.folder} has no tensor {name}. {DOWNLOAD_AGAIN}"
            )
        return self._entries[name]

    def _read_header(self, file: Path) -> Iterator[tuple[str, StoredTensor]]:
        # The library checks the header against the file, but does not give the tensors' offsets.
        # It also reports every failure to open as a missing file, so the file is opened first.
        with self._reading(file), file.open("rb") as stream, safe_open(file, framework="numpy"):
            length = int.from_bytes(stream.read(8), "little")
            header = json.loads(stream.read(length))
        header.pop("__metadata__", None)
        for name, fields in header.items():
            start = 8 + length + fields["data_offsets"][0]
            yield name, StoredTensor.row_major(file, fields["dtype"], tuple(fields["shape"]), start)

    def _load(self, stored: StoredTensor) -> "NDArray[Any]":
        with self._reading(stored.file):
            return stored.read()

    def _remedy(self, file: Path) -> str:
        return f"Delete {file.resolve()} and download the model again."

    @contextmanager
    def _reading(self, file: Path) -> Iterator[None]:
        try:
            yield
        except (SafetensorError, EOFError) as error:
            with file.open("rb") as stream:
                if stream.read(23) == b"version https://git-lfs":
                    raise ModelError(
                        f"{file} is a Git LFS pointer, not the weights. Run `git lfs pull` there."
                    ) from error
            raise ModelError(
                f"{file} is truncated or damaged ({error}). {self._remedy(file)}"
            ) from error
        except OSError as error:
            raise ModelError(
                f"Cannot read {file}: {error.strerror or error}. Check its permissions, or "
                "download the model again."
            ) from error


def shard_names(index: Path, with_vision: bool = False) -> list[str]:
    """The files that an index lists. Those with only vision tensors need `with_vision`."""
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ModelError(f"{index} lists no tensors under weight_map. {DOWNLOAD_AGAIN}")
    for name in weight_map.values():
        if not _stays_inside(name):
            raise ModelError(
                f"{index} lists the shard {name!r}, which is not a file inside the model's "
                f"folder. {DOWNLOAD_AGAIN}"
            )
    config = index.with_name(CONFIG)
    text_only = not with_vision and config.is_file() and is_multimodal(read_json(config))
    needed = (name for name in weight_map if not (text_only and is_vision_tensor(name)))
    return sorted({weight_map[name] for name in needed})


def _stays_inside(name: object) -> bool:
    # Judged by name, since the files of a cached download are links that lead out of the folder.
    if not isinstance(name, str) or not name or any(char in name for char in "\\:\0"):
        return False
    if len(name.encode(errors="replace")) > 255:  # The system would refuse to look for it.
        return False
    path = PurePosixPath(name)
    return not path.is_absolute() and ".." not in path.parts
