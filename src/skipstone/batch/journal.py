"""A job's answers on disk: appended to OUTPUT.partial as they come, and at last put in order.

OUTPUT appears only when it is whole. Every row's id names its job, so the files of any other job
or program are recognised, and left as they are.
"""

import fcntl
import json
import os
from array import array
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from skipstone.batch.job import FORMAT_VERSION, VERSION_KEY, BatchJob
from skipstone.errors import SkipstoneError
from skipstone.storage.atomic import atomic_path

_MISSING = -1
_ROW_START = b'{"id":"batch_req_'
_HEADER_START = b'{"%b":' % VERSION_KEY.encode()
# How a refusal names the header's keys.
_MEANINGS = {
    "input_sha256": "another input",
    "model_name": "another model",
    "model_sha256": "other model files",
    "engine": "other engine flags or another context length",
    "defaults": "other sampling flags, constraint or --extra-body",
    "chat": "other chat flags",
}


class JournalError(SkipstoneError):
    """A job's files cannot be used or written."""


class _OutputRow(msgspec.Struct):
    id: str
    line: int
    error: dict[str, Any] | None


def partial_of(output: Path) -> Path:
    return output.with_name(f"{output.name}.partial")


def check_output_path(output: Path) -> None:
    """The checks that need no job, and so can run before a model is downloaded."""
    with _write_errors(output):
        if output.exists() and not output.is_file():
            raise JournalError(f"{output} is not a file. Name a new file for the output.")
        if not os.access(output.parent, os.W_OK) or not output.parent.is_dir():
            raise JournalError(f"Cannot write in {output.parent}. Make it, or name another OUTPUT.")
        for file, start in ((output, _ROW_START), (partial_of(output), _HEADER_START)):
            if os.path.lexists(file):
                with file.open("rb") as stream:
                    if not start.startswith(stream.read(len(start))):
                        raise _foreign_file_error(file, "is not from a batch job")


class Journal:
    """Made by `open_journal`. It keeps 8 bytes of memory for each row."""

    def __init__(self, output: Path, file: BinaryIO, job: BatchJob, count: int) -> None:
        self.done = self.failed = 0
        self.first_failure = ""
        self._output, self._file, self._job = output, file, job
        self._offsets = array("q", [_MISSING]) * count
        self._end = 0

    def is_done(self, number: int) -> bool:
        return self._offsets[number] != _MISSING

    def add(self, line: bytes) -> None:
        """Append a row, unless it is a duplicate, which a restarted worker may send."""
        parsed = self._parse(line)
        assert parsed is not None
        if not self.is_done(parsed[0]):
            with _write_errors(self._output):
                self._file.write(line)
                self._file.flush()
            self._index(*parsed, len(line))

    def finish(self) -> None:
        """Write OUTPUT, in the input's order."""
        if self.done < len(self._offsets):
            raise JournalError("Some rows got no answer. Run the same command again to go on.")
        temporary = self._output.with_name(f".{self._job.digest}-{self._output.name[-100:]}")
        with _write_errors(self._output):
            with atomic_path(self._output, temporary), temporary.open("wb") as stream:
                for offset in self._offsets:
                    self._file.seek(offset)
                    stream.write(self._file.readline())
                self._check_output()  # Something else may have taken the name by now.
            partial_of(self._output).unlink()

    def recover(self) -> None:
        """Load the rows of earlier runs. Whatever follows a damaged line is answered again."""
        file, header = self._file, json.dumps(self._job.header).encode() + b"\n"
        file.seek(0)
        if (first := file.readline()).endswith(b"\n"):
            self._check_header(first)
            self._end = len(first)
            while (parsed := self._parse(line := file.readline())) and not self.is_done(parsed[0]):
                self._index(*parsed, len(line))
        file.seek(self._end)
        file.truncate()
        if not self._end:
            self._end = file.write(header)
            file.flush()
        self._check_output()
        for line in self._earlier_output():
            self.add(line)

    def _check_output(self) -> None:
        for _ in self._earlier_output():
            pass

    def _earlier_output(self) -> Iterator[bytes]:
        if not self._output.exists():
            return
        with self._output.open("rb") as stream:
            opening = b'{"id":"%b' % self._job.row_id(0).removesuffix("0").encode()
            for line in stream:
                if self._parse(line):
                    yield line
                elif line.endswith(b"\n") or not opening.startswith(line[: len(opening)]):
                    why = "has rows of another input, model or settings, or has been edited"
                    raise _foreign_file_error(self._output, why)

    def _check_header(self, line: bytes) -> None:
        file, ours = partial_of(self._output), self._job.header
        try:
            theirs = dict(json.loads(line))
        except (ValueError, TypeError, RecursionError):
            raise _foreign_file_error(file, "is damaged") from None
        if theirs.get(VERSION_KEY) != FORMAT_VERSION:
            raise _foreign_file_error(file, "is from another version of Skipstone")
        # The order of a schema's keys is the order of a reply's, so it counts.
        for key in (key for key in ours if json.dumps(theirs.get(key)) != json.dumps(ours[key])):
            meaning = _MEANINGS.get(key, f"another --{key.replace('_', '-')}")
            was = "" if key.endswith("sha256") else f" ({json.dumps(theirs.get(key)):.200})"
            raise JournalError(
                f"{file} was started with {meaning}{was}. Run the job as it was, or delete that "
                "file to start again."
            )
        if json.dumps(theirs) != json.dumps(ours):  # Its rows have other ids, and would be dropped.
            raise _foreign_file_error(file, "is from another version of Skipstone")

    def _parse(self, line: bytes) -> tuple[int, _OutputRow] | None:
        """A whole row of this job, and its number."""
        try:
            entry = msgspec.json.decode(line, type=_OutputRow)
            number = int(entry.id.rpartition("_")[2])
        except (ValueError, RecursionError, msgspec.DecodeError):
            return None
        ours = 0 <= number < len(self._offsets) and entry.id == self._job.row_id(number)
        return (number, entry) if ours and line.endswith(b"\n") else None

    def _index(self, number: int, entry: _OutputRow, size_bytes: int) -> None:
        self._offsets[number] = self._end
        self._end += size_bytes
        self.done += 1
        if entry.error is not None:
            self.failed += 1
            self.first_failure = (
                self.first_failure or f"line {entry.line}: {entry.error.get('message')}"
            )


@contextmanager
def open_journal(output: Path, job: BatchJob, count: int) -> Iterator[Journal]:
    check_output_path(output)
    partial = partial_of(output)
    with ExitStack() as stack:
        with _write_errors(output):
            file = partial.open("a+b")
        stack.callback(_close, file, output)
        with _write_errors(output):
            try:  # The lock dies with its process.
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise JournalError(f"Another job is writing {output}. Wait for it.") from None
            is_new = not os.fstat(file.fileno()).st_size
            journal = Journal(output, file, job, count)
            if is_new:  # A job that answers nothing must not stand in the way of a corrected one.
                stack.callback(_remove_if_unused, partial, journal)
            journal.recover()
        yield journal


def _remove_if_unused(partial: Path, journal: Journal) -> None:
    if not journal.done:
        partial.unlink(missing_ok=True)


def _close(file: BinaryIO, output: Path) -> None:
    with _write_errors(output):  # After a failed write, closing tries it again.
        file.close()


@contextmanager
def _write_errors(output: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise JournalError(
            f"Cannot write {output}: {error.strerror}. Mend that, and run the same command again "
            "to go on."
        ) from error


def _foreign_file_error(file: Path, why: str) -> JournalError:
    return JournalError(f"{file} exists, and {why}. Name another OUTPUT, or delete that file.")
