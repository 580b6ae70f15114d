"""The derived folder that stands for a GGUF model, and what its header alone says of it."""

import json
import math
import struct
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from skipstone.checkpoint import files
from skipstone.checkpoint.derived import derive_folder
from skipstone.checkpoint.gguf.config import FORMAT, make_config
from skipstone.checkpoint.gguf.header import Header, TensorInfo, read_header, unreadable_type_error
from skipstone.checkpoint.gguf.mapping import map_tensors
from skipstone.checkpoint.gguf.rope import ReadVector
from skipstone.checkpoint.gguf.shards import find_shards, open_file, read_shards, shard_count
from skipstone.checkpoint.gguf.source import FILE_TYPE_KEY, TENSOR_LIST
from skipstone.checkpoint.gguf.unpack import BLOCK_TYPES
from skipstone.checkpoint.gguf.variants import standardize
from skipstone.checkpoint.gguf.vocabulary import Vocabulary, check_tokenizer
from skipstone.errors import ModelError

# Raise it whenever the same file would give another folder.
VERSION = 2


class GgufSummary(NamedTuple):
    config: dict[str, Any]
    tensors: dict[str, TensorInfo]  # Of this one file, less any vision encoder's.
    shards: int
    file_type: str  # Such as "Q4_K_M".

    @property
    def weight_bytes(self) -> int:
        """About what these tensors take when loaded: what is not in blocks is packed as `q8`."""
        return sum(
            info.nbytes if info.type in BLOCK_TYPES else math.prod(info.shape)
            for info in self.tensors.values()
        )


def gguf_folder(
    path: Path,
    *,
    name: str | None = None,
    chat_template: str | None = None,
    generation: Mapping[str, Any] | None = None,
) -> Path:
    """A model's folder for a GGUF file, or for any one file of a split model.

    `name` is what messages call it. `chat_template` replaces the file's templates, and `generation`
    overrides keys of generation_config.json.
    """
    shards = find_shards(path.absolute())
    name = name or str(shards[0])

    def write(folder: Path) -> None:
        header = standardize(read_shards(shards, name))
        config = _check(header, name, partial(_read_vector, shards))
        if not {"token_embd.weight", "blk.0.attn_norm.weight"} <= header.tensors.keys():
            raise ModelError(
                f"{name} holds only part of a model, such as its vocabulary or its prediction "
                "head. Name the model's own GGUF file."
            )
        vocabulary = Vocabulary(header.metadata, name, config["vocab_size"])
        contents = {
            files.CONFIG: config,
            files.TOKENIZER: vocabulary.tokenizer(),
            files.TOKENIZER_CONFIG: vocabulary.tokenizer_config(chat_template),
            "generation_config.json": vocabulary.generation_config() | dict(generation or {}),
            TENSOR_LIST: {key: info[1:] for key, info in header.tensors.items()},
        }
        for file, value in contents.items():
            (folder / file).write_text(json.dumps(value, separators=(",", ":")))

    settings = {"chat_template": chat_template, "generation": dict(generation or {})}
    return derive_folder(FORMAT, VERSION, name, shards, write, settings)


def describe_gguf(stream: BinaryIO, name: str, size: int | None = None) -> GgufSummary:
    """Reads only the header of a file, or of a split model's first, and refuses what cannot run.

    The config is for checks and estimates: it lacks what only the tensors or other files can say.
    """
    header = standardize(read_header(stream, name, size))
    config = _check(header, name)
    return GgufSummary(config, header.tensors, shard_count(header), config[FILE_TYPE_KEY])


def _label(header: Header) -> str:
    """The name of the file's mix of types, or else the type that takes the most room."""
    import gguf

    number = header.metadata.get("general.file_type")
    known = next((kind.name for kind in gguf.LlamaFileType if kind == number), "")
    if name := known.partition("_")[2]:  # From MOSTLY_Q4_K_M or ALL_F32.
        return name
    sizes = Counter[str]()
    for info in header.tensors.values():
        sizes[info.type] += info.nbytes
    return max(sizes, key=sizes.__getitem__, default="GGUF")


def _check(header: Header, name: str, read: ReadVector | None = None) -> dict[str, Any]:
    """The config, if the architecture, the tokenizer and every tensor can be read."""
    import gguf
    import numpy as np

    config = make_config(header, name, read)
    check_tokenizer(header.metadata, name)
    for kind, tensor in {info.type: key for key, info in header.tensors.items()}.items():
        number = gguf.GGMLQuantizationType[kind]
        try:
            gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[number][1]), np.uint8), number)
        except NotImplementedError:
            raise unreadable_type_error(name, tensor, kind) from None
    map_tensors(config, header.tensors.values(), name)
    return config | {FILE_TYPE_KEY: _label(header)}


def _read_vector(shards: Sequence[Path], info: TensorInfo) -> list[float]:
    with open_file(shards[info.shard]) as stream:
        stream.seek(info.start)
        return [value for (value,) in struct.iter_unpack("<f", stream.read(info.nbytes))]
