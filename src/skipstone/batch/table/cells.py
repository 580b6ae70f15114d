"""CSV records as bytes, written so that a spreadsheet takes no cell for a formula."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from skipstone.datafiles.records import allow_long_cells

LINE_END = b"\r\n"
# The characters that OWASP lists for CSV injection, with their full-width forms. Some programs
# trim a cell first, so spaces before them do not help.
_FORMULA = re.compile(r"[\t\r]|\s*[-=+@\uff0d\uff1d\uff0b\uff20]")
_NEGATIVE_NUMBER = re.compile(r"-\d+([.,]\d+)*([eE][-+]?\d+)?", re.ASCII)
# Where Excel expects semicolons, it starts a cell at each of those and at each line, whatever the
# quotes. A list's item is left alone there, unless it could call a function or a program.
_INNER_FORMULA = re.compile(r'(?<=[;\r\n])(?="*(=|[-+@][^;\r\n]*(\w\(|\|)))')


def escape_formula(cell: str) -> str:
    """An apostrophe makes a spreadsheet show the rest as text."""
    is_formula = _FORMULA.match(cell) and not _NEGATIVE_NUMBER.fullmatch(cell)
    return "'" * bool(is_formula) + _INNER_FORMULA.sub("'", cell)


def encode_record(cells: Iterable[str]) -> bytes:
    """Every cell is quoted, since LibreOffice would also split one at a semicolon or a tab."""
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_ALL, lineterminator=LINE_END.decode()).writerow(cells)
    return text.getvalue().encode(errors="backslashreplace")  # JSON may hold half a character.


def decode_record(data: bytes) -> list[str] | None:
    """None if the bytes are not one record."""
    allow_long_cells()
    try:
        (cells,) = csv.reader(io.StringIO(data.decode("utf-8-sig"), newline=""), strict=True)
    except (ValueError, csv.Error):
        return None
    return cells


def split_records(stream: BinaryIO) -> Iterator[bytes]:
    """The bytes of each record. Only the last may be incomplete, even inside a character."""
    lines: list[bytes] = []
    quotes = 0
    for line in stream:
        lines.append(line)
        quotes += line.count(b'"')
        if quotes % 2 == 0:  # Otherwise the line ends inside a cell.
            yield b"".join(lines)
            lines = []
    if lines:
        yield b"".join(lines)
