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
    with open_data_file(file) as stream:
        data = stream.read(max_bytes)
    for magic, kind in _BINARY.items():
        if data.startswith(magic):
            raise DataFileError(f"{file} is {kind}, not text. Export or unpack it first.")
    encoding = json.detect_encoding(data)
    # A byte order is named only when there is no BOM and a zero byte suggests one. That is safe
    # for JSON, but would turn UTF-8 prose with a stray zero into Chinese characters.
    if encoding.endswith(("-le", "-be")):
        raise DataFileError.at(file, 1, _ZERO_BYTES)
    whole = max_bytes is None or len(data) < max_bytes  # A cut may fall inside a character.
    try:
        text = _unify_newlines(codecs.getincrementaldecoder(encoding)().decode(data, final=whole))
    except UnicodeDecodeError as error:
        # Legacy encodings cannot be told apart, and a wrong guess would change the text.
        before = _unify_newlines(error.object[: error.start].decode(encoding, "replace"))
        raise DataFileError.at(file, before.count("\n") + 1, NOT_UNICODE) from error
    if (zero := text.find("\0")) >= 0:
        raise DataFileError.at(file, text.count("\n", 0, zero) + 1, _ZERO_BYTES)
    return text.replace("\n\ufeff", "\n")  # Concatenated files keep their BOMs.


def _unify_newlines(text: str) -> str:
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
