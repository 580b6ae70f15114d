"""Decoding a user's text file, whatever its byte-order mark (BOM) and line ends."""

import codecs
import json
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path

from skipstone.errors import SkipstoneError

NOT_UNICODE = "this is not Unicode text. Save it as UTF-8."
_ZERO_BYTES = "plain text has no zero bytes. Save it as UTF-8."
_BLOCK_BYTES = 2**16
_BINARY = {b"PK\x03\x04": "a spreadsheet or a zip file", b"PAR1": "Parquet", b"\x1f\x8b": "gzipped"}


class DataFileError(SkipstoneError):
    """A file cannot be read as the data that it should hold."""

    @classmethod
    def at(cls, file: Path, line: int, problem: str) -> "DataFileError":
        return cls(f"{file}, line {line}: {problem}")


@contextmanager
def open_data_file(file: Path) -> Iterator[BufferedReader]:
    try:
        with file.open("rb") as stream:
            yield stream
    except OSError as error:
        raise DataFileError(f"Cannot read {file}: {error.strerror}. Check the path.") from error


def read_text(file: Path, max_bytes: int | None = None) -> str:
    """The file's text, or that of its first `max_bytes`, with every line end as a newline."""
    return "".join(read_lines(file, max_bytes))


def read_lines(file: Path, max_bytes: int | None = None) -> Iterator[str]:
    """The lines of `read_text`, each with its newline. Only a block of the file is in memory."""
    number, unfinished = 1, list[str]()
    try:
        for block in _decode_blocks(file, max_bytes):
            if (zero := block.find("\0")) >= 0:
                raise DataFileError.at(file, number + block.count("\n", 0, zero), _ZERO_BYTES)
            *ends, rest = block.split("\n")
            for end in ends:
                # Concatenated files keep their BOMs.
                yield "".join([*unfinished, end, "\n"]).removeprefix("\ufeff")
                number, unfinished = number + 1, []
            unfinished.append(rest)
    except UnicodeDecodeError as error:
        # Legacy encodings cannot be told apart, and a wrong guess would change the text.
        before = _unify_newlines(error.object[: error.start].decode(error.encoding, "replace"))
        hint = ' Excel calls that "CSV UTF-8".' if file.suffix.lower() == ".csv" else ""
        raise DataFileError.at(file, number + before.count("\n"), NOT_UNICODE + hint) from error
    if last := "".join(unfinished).removeprefix("\ufeff"):
        yield last


def _decode_blocks(file: Path, max_bytes: int | None) -> Iterator[str]:
    with open_data_file(file) as stream:
        data = stream.read(max_bytes or _BLOCK_BYTES)
        decoder, held = codecs.getincrementaldecoder(_encoding_of(file, data))(), ""
        while data:
            text = held + decoder.decode(data)
            if len(data) == max_bytes:  # The cut may fall inside a character.
                yield _unify_newlines(text)
                return
            # A line end of several characters may go on in the next block.
            cut = max(len(text.rstrip("\r")), len(text) - 2)
            yield _unify_newlines(text[:cut])
            data, held = stream.read(_BLOCK_BYTES), text[cut:]
        yield _unify_newlines(held + decoder.decode(b"", final=True))


def _encoding_of(file: Path, start: bytes) -> str:
    for magic, kind in _BINARY.items():
        if start.startswith(magic):
            raise DataFileError(f"{file} is {kind}, not text. Export or unpack it first.")
    encoding = json.detect_encoding(start)
    # A byte order is named only when there is no BOM and a zero byte suggests one. That is safe
    # for JSON, but would turn UTF-8 prose with a stray zero into Chinese characters.
    if encoding.endswith(("-le", "-be")):
        raise DataFileError.at(file, 1, _ZERO_BYTES)
    return encoding


def _unify_newlines(text: str) -> str:
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
