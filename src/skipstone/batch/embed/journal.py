"""The vectors made so far: OUTPUT.partial has the job's header, and then a line for each chunk.

Chunks are saved in the input's order, so a count of rows is all that a later run needs to know.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import msgspec

from skipstone.batch.embed.job import EmbedJob
from skipstone.batch.embed.texts import RowId
from skipstone.batch.files import check_header, locked_partial, partial_of, write_errors

FLOAT32 = "<f4"


class Chunk(msgspec.Struct):
    """The vectors of the input's rows from `start` to `stop`, less any that were skipped."""

    start: int
    stop: int
    ids: list[RowId]
    lines: list[int]
    vectors: bytes  # Of FLOAT32. JSON has them in base64.


class VectorJournal:
    """Made by `open_journal`."""

    def __init__(self, output: Path, file: BinaryIO, job: EmbedJob) -> None:
        self.done = 0  # Rows of the input, with any that were skipped.
        self.vectors = 0
        self._output, self._file = output, file
        header = json.dumps(job.header).encode() + b"\n"
        file.seek(0)
        if (first := file.readline()).endswith(b"\n"):
            check_header(partial_of(output), first, job.header)
        self._header = header
        end = 0
        for chunk in self.chunks():
            self._count(chunk)
            end = file.tell()
        file.truncate(end)  # Whatever follows a damaged line is embedded again.

    def add(self, chunk: Chunk) -> None:
        # The header comes with the first chunk, so a job that did nothing binds no later one.
        header = b"" if self.done else self._header
        with write_errors(self._output):
            self._file.write(header + msgspec.json.encode(chunk) + b"\n")
            self._file.flush()
        self._count(chunk)

    def chunks(self) -> Iterator[Chunk]:
        """Those that are saved, up to the first damaged line."""
        self._file.seek(0)
        self._file.readline()
        done = 0
        for line in self._file:
            try:
                chunk = msgspec.json.decode(line, type=Chunk)
            except (ValueError, RecursionError):
                return
            if chunk.start != done or not line.endswith(b"\n"):
                return
            yield chunk
            done = chunk.stop

    def remove(self) -> None:
        with write_errors(self._output):
            partial_of(self._output).unlink(missing_ok=True)

    def _count(self, chunk: Chunk) -> None:
        self.done = chunk.stop
        self.vectors += len(chunk.ids)


@contextmanager
def open_journal(output: Path, job: EmbedJob) -> Iterator[VectorJournal]:
    with locked_partial(output) as file:
        with write_errors(output):
            journal = VectorJournal(output, file, job)
        try:
            yield journal
        finally:
            if not journal.done:
                journal.remove()
