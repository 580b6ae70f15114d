"""A file's text, the same whatever its byte-order mark and line ends."""

import codecs
from pathlib import Path

from skipstone.errors import SkipstoneError

# UTF-32's little-endian mark begins with UTF-16's, so it goes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
)
_BINARY = {b"PK\x03\x04": "a spreadsheet or a zip file", b"PAR1": "Parquet", b"\x1f\x8b": "gzipped"}


class DataFileError(SkipstoneError):
    """A file cannot be read as the data that it should hold."""

    @classmethod
    def at(cls, file: Path, line: int, problem: str) -> "DataFileError":
        return cls(f"{file}, line {line}: {problem}")


def read_text(file: Path, max_bytes: int | None = None) -> str:
    """The text, or its start, with every line end as a newline."""
    try:
        with file.open("rb") as stream:
            data = stream.read(max_bytes)
    except OSError as error:
        raise DataFileError(f"Cannot read {file}: {error.strerror}. Check the path.") from error
    for magic, kind in _BINARY.items():
        if data.startswith(magic):
            raise DataFileError(f"{file} is {kind}, not text. Export or unpack it first.")
    whole = max_bytes is None or len(data) < max_bytes
    mark, encoding = next((pair for pair in _MARKS if data.startswith(pair[0])), (b"", "utf-8"))
    data = data.removeprefix(mark)
    try:
        text = _one_line_end(codecs.getincrementaldecoder(encoding)().decode(data, final=whole))
    except UnicodeDecodeError as error:
        # Which legacy encoding it is cannot be told, and a wrong guess would change the text.
        line = _one_line_end(data[: error.start].decode(encoding, "replace")).count("\n") + 1
        raise DataFileError.at(file, line, "this is not Unicode text. Save it as UTF-8.") from error
    if (zero := text.find("\0")) >= 0:
        line = text.count("\n", 0, zero) + 1
        raise DataFileError.at(file, line, "plain text has no zero bytes. Save it as UTF-8.")
    return text.replace("\n\ufeff", "\n")  # Files that were joined keep their marks.


def _one_line_end(text: str) -> str:
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
