"""The records of a JSON, JSONL, CSV or text file, each with the line on which it starts."""

import csv
import io
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import chain, islice, product, tee
from pathlib import Path
from typing import Any, TypeAlias

from skipstone.datafiles.text import DataFileError, read_lines

Record: TypeAlias = tuple[int, Any]

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_DELIMITERS = {".csv": ",;\t|", ".tsv": "\t,;|"}
_HEADER_LINES = 20  # How far down a header may stand, under a title or notes.
# A cell may be a whole book, but a quote that is never closed must not take in a huge file.
_MAX_CELL_CHARS = 2**26
_SPACE = re.compile(r"(?:\s|(?://|#).*)*+")  # With the comments that people add between records.
_FENCED = re.compile(r"(\s*)```\w*(\n.*\n)```\s*", re.DOTALL)
_DECODER = json.JSONDecoder()


class MissingHeaderError(DataFileError):
    """A table has none of the columns that were looked for."""


def normalize_name(name: str) -> str:
    """A field's name, without the case and the padding that people vary."""
    return "_".join(name.casefold().split())


def unique_names(names: Iterable[str]) -> list[str]:
    """A name that repeats an earlier one is numbered: `note`, `note_2`, `note_3`."""
    uses: dict[str, int] = {}  # By normalized name.
    unique = []
    for name in names:
        key, numbered = normalize_name(name), name
        while normalize_name(numbered) in uses:
            uses[key] += 1
            numbered = f"{name}_{uses[key]}"
        uses[normalize_name(numbered)] = 1
        unique.append(numbered)
    return unique


def allow_long_cells() -> None:
    """The `csv` module's limit is 128 KiB, and is shared by the whole process."""
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_CHARS))


def read_records(
    file: Path, columns: Collection[str], is_record: Callable[[list[Any]], bool]
) -> list[Record]:
    """All of `stream_records`."""
    return list(stream_records(file, columns, is_record))


def stream_records(
    file: Path, columns: Collection[str], is_record: Callable[[list[Any]], bool]
) -> Iterator[Record]:
    """A table's rows become dicts, and plain text's lines strings. Only JSON is read whole.

    A table's header has one of `columns`. `is_record` tells a JSON array that is one record from
    one that lists records.
    """
    suffix = file.suffix.lower()
    head, lines = _peek(read_lines(file))
    if head.startswith("```"):  # Pasted from a chat or a README.
        text = "".join(lines)
        if fenced := _FENCED.fullmatch(text):
            text = fenced[1] + fenced[2]
        head, lines = _peek(io.StringIO(text, newline="\n"))
    if not head:
        return iter(())
    if suffix in _DELIMITERS:
        return _read_table(file, lines, _DELIMITERS[suffix], columns)
    # Pipes have no suffix, and editors add `.txt`; but a line of prose may open with a bracket.
    if suffix in _JSON_SUFFIXES or re.match(r'\{\s*"[^"\n]*"\s*:|\[\s*[{"\[]', head):
        return _JsonReader(file, "".join(lines), is_record).records(columns)
    first = head.partition("\n")[0].strip()
    if any(_is_plainly_header(first, mark, columns) for mark in ",;\t|"):
        return _read_table(file, lines, ",;\t|", columns)
    return ((number, text) for number, line in enumerate(lines, 1) if (text := line.strip()))


def _peek(lines: Iterator[str]) -> tuple[str, Iterator[str]]:
    """The first few lines that are not blank, and all of the lines again."""
    ahead, lines = tee(lines)
    return "".join(islice(filter(str.strip, ahead), 3)).lstrip(), lines


def has_trailing_comma(error: json.JSONDecodeError) -> bool:
    """Whether a comma before a closing bracket caused the error, which the parser does not say."""
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos : error.pos + 1]
    return before.endswith(",") and rest in ("]", "}")


class _JsonReader:
    """Reads consecutive JSON values, so JSONL, one array and indented objects all read alike."""

    def __init__(self, file: Path, text: str, is_record: Callable[[list[Any]], bool]) -> None:
        self._file, self._text, self._is_record = file, text, is_record
        self._counted_to, self._line = 0, 1

    def records(self, columns: Collection[str]) -> Iterator[Record]:
        at = self._skip(0)
        while at < len(self._text):
            value, end = self._decode(at)
            alone = self._skip(end) == len(self._text) and self._skip(0) == at
            if alone and isinstance(value, dict) and (key := _records_key(value, columns)):
                names = list(self._members(at))
                at = next(names[i + 1][0] for i in range(0, len(names), 2) if names[i][1] == key)
                value = value[key]
            if alone and isinstance(value, list) and not self._is_record(value):
                yield from ((self._line_of(start), item) for start, item in self._members(at))
            else:
                yield self._line_of(at), value
            at = self._skip(end)

    def _members(self, at: int) -> Iterator[tuple[int, Any]]:
        """Where each item of a valid array starts; or each key and value of an object."""
        while self._text[at] not in "]}" and self._text[at := self._skip(at + 1)] not in "]}":
            value, end = self._decode(at)
            yield at, value
            at = self._skip(end)

    def _decode(self, at: int) -> tuple[Any, int]:
        try:
            return _DECODER.raw_decode(self._text, at)
        except json.JSONDecodeError as error:
            line, column, reason = error.lineno, error.colno, error.msg
            before, rest = self._text[: error.pos].rstrip(), self._text[error.pos : error.pos + 1]
            if stray_comma := has_trailing_comma(error):
                reason = "a comma follows the last item"
            # A record that was cut short is noticed only where the next begins, or at the end.
            if stray_comma or (self._text[at] == "{" and (column == 1 or not rest)):
                line, column = before.count("\n") + 1, len(before) - before.rfind("\n")
            problem = f"this is not valid JSON at column {column} ({reason})."
        except (RecursionError, ValueError):
            line, problem = self._line_of(at), "this JSON is too deep, or has too long a number."
        raise DataFileError.at(self._file, line, f"{problem} Correct the record or remove it.")

    def _skip(self, at: int) -> int:
        match = _SPACE.match(self._text, at)
        return match.end() if match else at

    def _line_of(self, at: int) -> int:
        """The line number at an offset. Offsets must not decrease, so the text is scanned once."""
        self._line += self._text.count("\n", self._counted_to, at)
        self._counted_to = at
        return self._line


def _records_key(value: dict[str, Any], columns: Collection[str]) -> str | None:
    """The key of the records in an object like `{"data": [...]}`."""
    lists = [key for key, item in value.items() if isinstance(item, list)]
    is_record = any(normalize_name(key) in columns for key in value)
    return lists[0] if len(lists) == 1 and not is_record else None


def _read_table(
    file: Path, lines: Iterator[str], delimiters: str, columns: Collection[str]
) -> Iterator[Record]:
    allow_long_cells()
    top = list(islice(lines, _HEADER_LINES))
    start, delimiter = _find_header(file, top, delimiters, columns)
    rows = chain(top[start:], lines)
    reader = csv.reader(rows, delimiter=delimiter, skipinitialspace=True, strict=True)
    header: list[str] = []
    keys: list[str] = []
    while True:
        line = start + reader.line_num + 1
        try:
            row = next(reader, None)
        except csv.Error as error:
            raise DataFileError.at(
                file, line, f'this row is badly quoted ({error}). Write a quote in a cell as "".'
            ) from None
        if row is None:
            return
        cells = [cell.strip() for cell in row]
        if not header:
            header = cells
            names = [name for name in map(normalize_name, header) if name in columns]
            if len(names) != len(set(names)):
                raise DataFileError.at(file, line, "two columns have one name. Rename one.")
            keys = unique_names(name or f"column_{at}" for at, name in enumerate(header, 1))
        elif not any(cells) or cells == header:  # Tables that were joined repeat the header.
            continue
        elif len(cells) > len(header):
            # Even if the extra cells are empty: a delimiter in a text may have pushed them there.
            raise DataFileError.at(
                file,
                line,
                f"this row has {len(row)} cells under a header of {len(header)}. Put quotes around "
                f"text that holds {delimiter!r}, or give the header as many cells as the rows.",
            )
        else:
            # A spreadsheet saves blank columns too. One without a name counts where it has text.
            named = zip(keys, header, cells + [""] * len(header), strict=False)
            yield line, {key: cell for key, name, cell in named if name or cell}


def _find_header(
    file: Path, lines: list[str], delimiters: str, columns: Collection[str]
) -> tuple[int, str]:
    """The first row that has all of `columns`, or else any: a note above it may spell one."""
    partial = []
    for index, delimiter in product(range(len(lines)), delimiters):
        # A cell of the header may have line breaks too.
        cells = next(csv.reader(lines[index:], delimiter=delimiter, skipinitialspace=True), [])
        found = {normalize_name(cell) for cell in cells}.intersection(columns)
        if found == set(columns):
            return index, delimiter
        if found:
            partial.append((index, delimiter))
    if partial:
        return partial[0]
    first = next((index for index, line in enumerate(lines) if line.strip()), 0)
    raise MissingHeaderError.at(
        file,
        first + 1,
        f"{lines[first].strip()[:80]!r} is not a header with one of these columns: "
        f"{', '.join(columns)}. Add such a header, or name the column to read.",
    )


def _is_plainly_header(line: str, delimiter: str, columns: Collection[str]) -> bool:
    """With no suffix to go by, "Question, then answer it" must stay a line of text.

    Prose has no tabs, so between those a name may have several words, as in Excel's `.txt` files.
    """
    cells = line.split(delimiter)
    name = r"[\w #/()-]*" if delimiter == "\t" else r"\w*"
    return (
        len(cells) > 1
        and any(normalize_name(cell) in columns for cell in cells)
        and all(re.fullmatch(name, cell) for cell in cells)
    )
