"""Hugging Face's format: one safetensors file, or shards with an index.

Its matrices are floats, or are quantized in one of the `schemes`.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from skipstone.checkpoint import finetuned
from skipstone.checkpoint.blocks import BlockFormat, BlockMatrix
from skipstone.checkpoint.encoder_names import with_encoder_names
from skipstone.checkpoint.experts import unstack_experts
from skipstone.checkpoint.files import (
    CONFIG,
    DOWNLOAD_AGAIN,
    SPECULATOR_KEY,
    missing_from_folder,
    read_json,
)
from skipstone.checkpoint.multimodal import is_multimodal, is_vision_tensor, text_name
from skipstone.checkpoint.schemes.config import read_scheme
from skipstone.checkpoint.schemes.layers import CODE_PARTS, open_matrix
from skipstone.checkpoint.schemes.matrix import CodedMatrix, Layer
from skipstone.checkpoint.source import FLOAT_TYPES, Encoding, FloatType, TensorSource
from skipstone.checkpoint.stored import DamagedFileError, StoredTensor
from skipstone.checkpoint.tied_head import is_copy
from skipstone.checkpoint.vision_names import vision_entry
from skipstone.errors import ModelError
from skipstone.graph.values import Tensor

if TYPE_CHECKING:
    from numpy.typing import NDArray

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"

_EMBEDDING, _LM_HEAD = "model.embed_tokens.weight", "lm_head.weight"
_READ_AS: dict[str, FloatType] = {name.upper(): kind for name, kind in FLOAT_TYPES.items()}
_READ_AS["F64"] = "f32"


class SafetensorsSource(TensorSource):
    MARKERS = (WEIGHTS, INDEX)

    def __init__(self, folder: Path, config: dict[str, Any], with_vision: bool = False) -> None:
        self.folder, self.files = folder, self.find_files(folder, with_vision)
        self._scheme = read_scheme(config)
        self.quantization_name = self._scheme.title
        self._matrices: dict[str, CodedMatrix | None] = {}
        # By the names in the files.
        self.stored = {name: entry for f in self.files for name, entry in self._read_header(f)}
        entries = with_encoder_names(finetuned.unwrap(self.stored), config.get("model_type"))
        entries |= dict(unstack_experts(entries, config.get("model_type")))
        # Not only for multimodal configs: a text model that was saved alone keeps the prefixes.
        entries = {text_name(name): entry for name, entry in entries.items()}
        is_draft_head = SPECULATOR_KEY in config  # Its names have no `model.` by design.
        entries = entries if is_draft_head else finetuned.with_one_model_prefix(entries)
        self._entries = dict(map(vision_entry, entries, entries.values()))
        tied = config.get("tie_word_embeddings")
        # safetensors keeps one name of a shared tensor, and a trainer may have chosen the head's.
        if tied is not False and not is_draft_head and not self.has(_EMBEDDING):
            self._alias(_EMBEDDING, _LM_HEAD)
        # A multimodal config may tie the LM head although its text_config does not.
        if tied and is_multimodal(config) and not self.has(_LM_HEAD):
            self._alias(_LM_HEAD, _EMBEDDING)

    @classmethod
    def find_files(cls, folder: Path, with_vision: bool = False) -> list[Path]:
        single, index = (folder / name for name in cls.MARKERS)
        if single.is_file():  # It wins over an index, as in transformers.
            return [single]
        if not index.is_file():
            raise missing_from_folder(folder, single.name)
        shards = [folder / name for name in shard_names(index, with_vision)]
        for shard in shards:
            if not shard.is_file():
                raise ModelError(
                    f"{shard} is missing, though {index.name} lists it. {DOWNLOAD_AGAIN}"
                )
        return shards

    def has(self, name: str) -> bool:
        layer, _, part = name.rpartition(".")
        coded = (f"{layer}.{codes}" in self._entries for codes in CODE_PARTS)
        return name in self._entries or (part == "weight" and any(coded))

    def has_own_head(self) -> bool:
        if not (self.has(_LM_HEAD) and self.has(_EMBEDDING)):
            return False
        head, embedding = (self._entries.get(name) for name in (_LM_HEAD, _EMBEDDING))
        if not (head and embedding and {head.dtype, embedding.dtype} <= _READ_AS.keys()):
            return True  # At least one is quantized, and so has errors of its own.
        return not is_copy(head, embedding, self.load)

    def shape(self, name: str) -> tuple[int, ...]:
        return (self._matrix(name) or self._entry(name)).shape

    def encoding(self, tensor: Tensor) -> Encoding:
        name, shape = tensor.source.name, tensor.source.shape
        matrix = self._matrix(name, shape[-1] if shape else None)
        entry = matrix or self._entry(name)
        if isinstance(entry, StoredTensor) and entry.dtype not in _READ_AS:
            raise ModelError(
                f"The tensor {name} in {entry.file} is stored as {entry.dtype}, with no scales "
                "that Skipstone can read. Use the model's original checkpoint, or download this "
                "one again."
            )
        if entry.shape != shape:
            place = entry.file if isinstance(entry, StoredTensor) else self.folder
            raise ModelError(
                f"The tensor {name} in {place} has the shape {list(entry.shape)}, but config.json "
                f"implies {list(shape)}. {finetuned.remedy_for_shape(name, entry.shape, shape)}"
            )
        return _READ_AS[entry.dtype] if isinstance(entry, StoredTensor) else "f32"

    def read(self, tensor: Tensor, rows: slice = slice(None)) -> "NDArray[Any]":
        view, (extent, order) = tensor.source, _locate(tensor, rows)
        if matrix := self._checked_matrix(tensor):
            values = matrix.read_floats(extent)
        else:
            values = self.load(self._entries[view.name].rows(extent))
        if order is not None:
            values = values[order]
        if view.offset or values.dtype == "float64":
            values = values.astype("float32")
        return values + view.offset if view.offset else values

    def block_format(self, tensor: Tensor) -> BlockFormat | None:
        matrix = self._checked_matrix(tensor)
        return matrix.format if matrix and not tensor.source.offset else None

    def read_blocks(self, tensor: Tensor, rows: slice = slice(None)) -> BlockMatrix:
        matrix, (extent, order) = self._checked_matrix(tensor), _locate(tensor, rows)
        assert matrix
        blocks = matrix.read_blocks(extent)
        return blocks if order is None else blocks.take(order)

    def converted_type(self, tensor: Tensor) -> str | None:
        matrix = self._checked_matrix(tensor)
        return matrix.title if matrix and not self.block_format(tensor) else None

    def read_integers(self, name: str) -> "NDArray[Any]":
        entry = self._entry(name)
        if entry.dtype not in ("I32", "I64"):
            raise ModelError(
                f"The tensor {name} in {entry.file} is stored as {entry.dtype}, not as integers. "
                f"{DOWNLOAD_AGAIN}"
            )
        return self.load(entry)

    def load(self, stored: StoredTensor) -> "NDArray[Any]":
        with self._reading(stored.file):
            return stored.read()

    def _entry(self, name: str) -> StoredTensor:
        if name not in self._entries:
            remedy = finetuned.remedy_for_missing(name, self._entries)
            raise ModelError(f"The checkpoint in {self.folder} has no tensor {name}. {remedy}")
        return self._entries[name]

    def _alias(self, name: str, existing: str) -> None:
        if (entry := self._entries.get(existing)) and entry.dtype in _READ_AS:
            self._entries[name] = entry

    def _matrix(self, name: str, inputs: int | None = None) -> CodedMatrix | None:
        """Set if the tensor is a weight that is stored as codes and scales."""
        if name not in self._matrices:
            layer_name, _, part = name.rpartition(".")
            layer = Layer(layer_name, self._entries, self.load)
            is_weight = part == "weight"
            self._matrices[name] = open_matrix(layer, self._scheme, inputs) if is_weight else None
        return self._matrices[name]

    def _checked_matrix(self, tensor: Tensor) -> CodedMatrix | None:
        self.encoding(tensor)
        return self._matrices.get(tensor.source.name)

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

    def _remedy(self, file: Path) -> str:
        return f"Delete {file.resolve()} and download the model again."

    @contextmanager
    def _reading(self, file: Path) -> Iterator[None]:
        try:
            yield
        except (SafetensorError, DamagedFileError) as error:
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
        if not stays_inside(name):
            raise ModelError(
                f"{index} lists the shard {name!r}, which is not a file inside the model's "
                f"folder. {DOWNLOAD_AGAIN}"
            )
    config = index.with_name(CONFIG)
    text_only = not with_vision and config.is_file() and is_multimodal(read_json(config))
    needed = (name for name in weight_map if not (text_only and is_vision_tensor(name)))
    return sorted({weight_map[name] for name in needed})


def _locate(tensor: Tensor, rows: slice) -> tuple[range, list[int] | None]:
    """The stored rows that hold some of a view's, and which of them it has, unless that is all."""
    view = tensor.source
    wanted = (range(view.shape[0]) if view.rows is None else view.rows)[rows]
    if isinstance(wanted, range) and wanted.step == 1 and wanted:
        return wanted, None
    extent = range(min(wanted, default=0), max(wanted, default=0) + 1)
    return extent, [row - extent.start for row in wanted]


def stays_inside(name: object) -> bool:
    # Judged by name, since the files of a cached download are links that lead out of the folder.
    if not isinstance(name, str) or not name or any(char in name for char in "\\:\0"):
        return False
    if len(name.encode(errors="replace")) > 255:  # The system would refuse to look for it.
        return False
    path = PurePosixPath(name)
    return not path.is_absolute() and ".." not in path.parts
