"""Finds and joins the files of a model that is split: NAME-00001-of-00003.gguf and so on."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from skipstone.checkpoint.gguf.header import (
    MAX_TENSORS,
    Header,
    TensorInfo,
    damaged_error,
    read_header,
)
from skipstone.errors import ModelError

_SHARD = re.compile(r"(?s)(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.ASCII | re.IGNORECASE)
_SAME_DOWNLOAD = "Download all the parts again, from one quantization of the model."


def shard_names(file_name: str) -> list[str]:
    """The names of all a model's files, from that of any one."""
    match = _SHARD.fullmatch(file_name)
    if match is None or not 1 <= int(match[2]) <= int(match[3]):
        return [file_name]
    stem, _, count, suffix = match.groups()
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)]


def shard_count(header: Header) -> int:
    count = header.metadata.get("split.count")
    return max(count, 1) if type(count) is int else 1  # Merging leaves a count of 0.


def find_shards(path: Path) -> list[Path]:
    """They are looked for beside `path`, even if it is a link."""
    if not os.path.isfile(path):  # noqa: PTH113 (pathlib's raises on a name that is too long)
        raise ModelError(f"There is no file {path}. Check the path.")
    files = [path.with_name(name) for name in shard_names(path.name)]
    if missing := next((file for file in files if not file.is_file()), None):
        if shard_count(_read_one(path, str(path))) == 1:  # A whole file with a part's name.
            return [path]
        raise ModelError(
            f"{missing} is missing. The model is split into {len(files)} files: download them all "
            "into one folder."
        )
    return files


def read_shards(files: Sequence[Path], name: str) -> Header:
    """The first file's metadata, and the tensors of them all."""
    first = _read_one(files[0], name)
    if len(files) == 1:
        if (count := shard_count(first)) > 1:
            raise ModelError(
                f"{name} is one part of a model that is split into {count} files. Put them in one "
                f"folder under their own names, such as NAME-00001-of-{count:05}.gguf."
            )
        return first
    total = first.metadata.get("split.tensors.count")
    tensors: dict[str, TensorInfo] = {}
    for index, file in enumerate(files):
        header = _read_one(file, str(file)) if index else first
        place = [header.metadata.get(f"split.{key}") for key in ("no", "count", "tensors.count")]
        if place != [index, len(files), total] or not header.tensors.keys().isdisjoint(tensors):
            raise ModelError(
                f"{file} is not part {index + 1} of {len(files)} of this model. {_SAME_DOWNLOAD}"
            )
        tensors |= {key: info._replace(shard=index) for key, info in header.tensors.items()}
        if len(tensors) > MAX_TENSORS:
            raise damaged_error(name, f"its parts have over {MAX_TENSORS:,} tensors")
    if len(tensors) != total:
        raise ModelError(
            f"The parts of {name} hold {len(tensors):,} tensors, and should hold {total!r:.20}. "
            + _SAME_DOWNLOAD
        )
    return Header(first.metadata, tensors)


@contextmanager
def open_file(file: Path) -> Iterator[BinaryIO]:
    try:
        with file.open("rb") as stream:
            yield stream
    except OSError as error:
        raise ModelError(
            f"Cannot read {file}: {error.strerror or error}. Check the path and its permissions."
        ) from error


def _read_one(file: Path, name: str) -> Header:
    with open_file(file) as stream:
        return read_header(stream, name, os.fstat(stream.fileno()).st_size)
