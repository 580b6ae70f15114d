"""What a stored model is, from its config and headers. Nothing is written or converted."""

import math
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from skipstone.checkpoint.derived import read_marker
from skipstone.checkpoint.files import read_config
from skipstone.checkpoint.gguf.config import is_gguf
from skipstone.checkpoint.gguf.shards import find_shards
from skipstone.checkpoint.hub.labels import quantization_label
from skipstone.checkpoint.kinds import check_kind
from skipstone.checkpoint.merged import merged_parts
from skipstone.checkpoint.multimodal import text_config
from skipstone.checkpoint.quantized import MANIFEST, Manifest
from skipstone.checkpoint.reader import source_for
from skipstone.checkpoint.schemes.config import declared_quantization
from skipstone.checkpoint.sentence.modules import transformer_folder
from skipstone.errors import ModelError


class Description(NamedTuple):
    config: dict[str, Any]
    format: str  # "gguf", "safetensors" or "pytorch".
    quantization: str | None  # That of the files, such as Q4_K_M or AWQ.
    file_bytes: int
    parameters: int | None = None

    @property
    def family(self) -> str:
        return str(text_config(self.config).get("model_type", ""))


def describe(path: Path) -> Description:
    """Of a folder or a GGUF file. Raises if it is damaged, or no language model."""
    try:
        if not path.is_dir():
            return _describe_gguf(path)
        if parts := merged_parts(path):
            return describe(parts[0])
        path = transformer_folder(path)
        marker, config = read_marker(path), read_config(path)
        if marker and is_gguf(config):
            return describe(marker.inputs[0])
        check_kind(str(path), config, pooling=True)
        weights = source_for(path).find_files(path)
        size = sum(file.stat().st_size for file in weights)
    except OSError as error:
        raise ModelError(f"Cannot read {error.filename}: {error.strerror}.") from error
    scheme = declared_quantization(config)
    method = scheme and scheme.text("quant_method", "")
    method = Manifest(path).quantization if (path / MANIFEST).exists() else method
    form = "pytorch" if weights and weights[0].suffix == ".bin" else "safetensors"
    return Description(config, form, method.upper() if method else None, size)


def _describe_gguf(path: Path) -> Description:
    first, *others = find_shards(path)
    stat = first.stat()
    found = _read_header(first, stat.st_size, stat.st_mtime_ns)
    if isinstance(found, str):
        raise ModelError(found)
    if not others:
        return found
    file_bytes = found.file_bytes + sum(shard.stat().st_size for shard in others)
    return found._replace(file_bytes=file_bytes, parameters=None)


@lru_cache(maxsize=256)  # A server's clients poll its list of models.
def _read_header(file: Path, size: int, mtime_ns: int) -> Description | str:
    """Of this one file, or else why it is refused."""
    from skipstone.checkpoint.gguf.folder import describe_gguf

    try:
        with file.open("rb") as stream:
            summary = describe_gguf(stream, str(file), size)
    except ModelError as error:
        return str(error)
    # The header has no word for a publisher's own mix, such as UD-Q4_K_XL.
    named = quantization_label(file.name) or ""
    label = named if named.startswith("UD-") or not summary.file_type else summary.file_type
    parameters = sum(math.prod(tensor.shape) for tensor in summary.tensors.values())
    return Description(summary.config, "gguf", label or None, size, parameters)
