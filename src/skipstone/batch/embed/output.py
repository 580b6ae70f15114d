"""The finished files: JSON Lines, or a NumPy array with its rows' ids beside it.

Each line names its job, so the files of any other job or program are recognised and left alone.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np

from skipstone.batch.embed.job import VERSION_KEY, EmbedJob
from skipstone.batch.embed.journal import FLOAT32, VectorJournal
from skipstone.batch.files import (
    JournalError,
    check_start,
    check_writable,
    foreign_file_error,
    partial_of,
    write_errors,
)
from skipstone.protocols import wire
from skipstone.storage.atomic import atomic_path

_START = b'{"%b":' % VERSION_KEY.encode()  # Of every line, and of the journal's header.
_NOT_OURS = "is not from `skipstone embed`"


class VectorFiles:
    """Making one runs the checks that need no job, and so can come before a model's download."""

    def __init__(self, output: Path) -> None:
        suffix = output.suffix.lower()
        if suffix not in (".jsonl", ".ndjson", ".npy"):
            raise JournalError(f"Cannot write vectors to {output}. End it with .jsonl or .npy.")
        self.is_array = suffix == ".npy"
        # Writing through a link leaves it a link.
        self.path = output.resolve()
        self.rows_path = output.with_suffix(".ids.jsonl").resolve() if self.is_array else self.path
        for file in (self.path, self.rows_path):
            check_writable(file)
        for file in (self.rows_path, partial_of(self.path)):
            check_start(file, _START, _NOT_OURS)
        if _has_data(self.path) and not _has_data(self.rows_path):
            raise foreign_file_error(self.path, _NOT_OURS)

    def exist(self, job: EmbedJob) -> bool:
        """Whether this job has written them. Raises if anything else has."""
        why = "is from another input, model or settings"
        if self.is_array and _has_data(self.path):
            why += f", as is {self.path.name}, which goes with it"
        check_start(self.rows_path, _line_start(job), why)
        if _has_data(self.path) and not _has_data(self.rows_path):
            raise foreign_file_error(self.path, _NOT_OURS)
        return _has_data(self.path)

    def check_whole(self, job: EmbedJob, count: int, width: int) -> None:
        start, why = _line_start(job), "has been cut short or edited"
        with write_errors(self.path), self.rows_path.open("rb") as stream:
            lines = ours = 0
            for line in stream:
                lines += 1
                ours += line.startswith(start) and line.endswith(b"\n")
            if not lines == ours == count:
                raise foreign_file_error(self.rows_path, why)
            if self.is_array and _array_shape(self.path) != (count, width):
                raise foreign_file_error(self.path, why)

    def write(self, job: EmbedJob, journal: VectorJournal, width: int) -> None:
        """`path` is written last, so when it exists the job is finished."""
        with self._replace(self.rows_path, job) as stream:
            for chunk in journal.chunks():
                vectors = np.frombuffer(chunk.vectors, FLOAT32).reshape(-1, width)
                for row_id, line, vector in zip(chunk.ids, chunk.lines, vectors, strict=True):
                    row = job.VERSION | {"job": job.digest, "id": row_id, "line": line}
                    embedding = {} if self.is_array else {"embedding": vector.tolist()}
                    stream.write(wire.json_line(row | embedding))
        if self.is_array:
            with self._replace(self.path, job) as stream:
                shape = (journal.vectors, width)
                header = {"descr": FLOAT32, "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(stream, header)
                stream.writelines(chunk.vectors for chunk in journal.chunks())

    @contextmanager
    def _replace(self, file: Path, job: EmbedJob) -> Iterator[BinaryIO]:
        temporary = file.with_name(f".{job.digest}-{file.name[-100:]}")
        with write_errors(file), atomic_path(file, temporary), temporary.open("wb") as stream:
            yield stream
            if self.exist(job):  # Something else has taken the name while the job ran.
                raise foreign_file_error(self.path, "was made while this job ran")


def _line_start(job: EmbedJob) -> bytes:
    return wire.json_line(job.VERSION | {"job": job.digest}).removesuffix(b"}\n")


def _has_data(file: Path) -> bool:
    return file.exists() and file.stat().st_size > 0


def _array_shape(file: Path) -> tuple[int, ...] | None:
    try:
        return tuple(np.lib.format.open_memmap(file, "r").shape)
    except ValueError:
        return None
