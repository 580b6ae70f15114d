"""The texts to embed and their ids, a few at a time, from a file of any size."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

from skipstone.batch.files import HashedFile
from skipstone.datafiles.lines import BadRecord, read_any_format
from skipstone.datafiles.records import normalize_name
from skipstone.datafiles.text import DataFileError

# A record's text is in `text`, or else in the only one of the others that it has.
_TEXT_FIELDS = (
    *("text", "content", "contents", "page_content", "passage", "document", "chunk", "body"),
    *("sentence", "input", "prompt", "query", "question"),
)
_ID_FIELDS = ("id", "custom_id", "_id", "doc_id", "docid", "question_id")
# A chunk is the work that a kill may lose: about 8,000 tokens.
CHUNK_ROWS = 256
CHUNK_CHARS = 2**15

RowId: TypeAlias = str | int | float | None


@dataclass(frozen=True, slots=True)
class TextRow:
    line: int
    id: RowId = None
    text: str = ""
    problem: str | None = None  # Why the row cannot be embedded.


class _BadRowError(ValueError):
    pass


class BadRows:
    """Counts the rows that cannot be embedded, and remembers the first."""

    def __init__(self) -> None:
        self.count = 0
        self.first: TextRow | None = None

    def add(self, rows: list[TextRow]) -> None:
        for row in rows:
            if row.problem:
                self.count, self.first = self.count + 1, self.first or row

    def check(self, file: Path, total: int, *, allowed: bool) -> None:
        """Raise for the first, unless they are `allowed` and some row is left."""
        if self.first is None or (allowed and self.count < total):
            return
        if self.count == total:
            others = "No row is usable."
        else:
            others = f"--skip-bad-rows leaves out such rows: {self.count:,} of {total:,}."
        raise DataFileError.at(file, self.first.line, f"{self.first.problem} {others}")


class TextFile(HashedFile):
    """Reads the file through once, so that a row that cannot be read is found before any work."""

    def __init__(
        self, path: Path, field: str | None, id_field: str | None, *, skip_bad_rows: bool
    ) -> None:
        super().__init__(path)
        self._field = None if field is None else normalize_name(field)
        self._id_field = None if id_field is None else normalize_name(id_field)
        self.count, bad = 0, BadRows()
        for rows in self.chunks():
            self.count += len(rows)
            bad.add(rows)
        if not self.count:
            raise DataFileError(f"{path} holds no texts. Put one on each line.")
        bad.check(path, self.count, allowed=skip_bad_rows)

    def chunks(self, start: int = 0) -> Iterator[list[TextRow]]:
        """The rows after the first `start`."""
        columns = _TEXT_FIELDS if self._field is None else (self._field,)
        rows: list[TextRow] = []
        chars = 0
        for line, record in islice(read_any_format(self.path, columns), start, None):
            rows.append(row := self._row(line, record))
            chars += len(row.text)
            if len(rows) == CHUNK_ROWS or chars >= CHUNK_CHARS:
                self.check_unchanged()
                yield rows
                rows, chars = [], 0
        self.check_unchanged()
        if rows:
            yield rows

    def _row(self, line: int, record: Any) -> TextRow:
        if isinstance(record, BadRecord):
            return TextRow(line, problem=record.problem)
        fields = record if isinstance(record, dict) else {}
        fields = {normalize_name(name): value for name, value in fields.items()}
        try:
            has_fields = isinstance(record, dict) or self._field is not None
            text = fields[self._text_field(fields)] if has_fields else record
            return TextRow(line, self._id(fields), _checked_text(text))
        except _BadRowError as error:
            return TextRow(line, problem=str(error))

    def _text_field(self, fields: dict[str, Any]) -> str:
        if self._field is not None:
            return _named(fields, self._field, "--field")
        # Data sets that were merged fill the fields that a record lacks with null.
        present = [name for name in _TEXT_FIELDS if name in fields]
        present = [name for name in present if fields[name] is not None] or present[:1]
        if not present:
            raise _BadRowError(
                f"this record has {_listed(fields)}, but none of these: {', '.join(_TEXT_FIELDS)}. "
                "Name the text's field with --field."
            )
        if len(present) > 1 and present[0] != "text":
            raise _BadRowError(
                f"the text could be in `{present[0]}` or in `{present[1]}`. Choose with --field."
            )
        return present[0]

    def _id(self, fields: dict[str, Any]) -> RowId:
        if self._id_field is not None:
            value = fields[_named(fields, self._id_field, "--id-field")]
        else:
            given = (fields[name] for name in _ID_FIELDS if fields.get(name) not in (None, ""))
            value = next(given, None)
        if isinstance(value, dict) and value.keys() == {"$oid"}:  # As MongoDB exports its ids.
            value = value["$oid"]
        if isinstance(value, str):
            return _checked_unicode(value)
        if value is None or type(value) is int or (type(value) is float and math.isfinite(value)):
            return value
        raise _BadRowError("the id is not a text or a number. Name another field with --id-field.")


def _named(fields: dict[str, Any], name: str, flag: str) -> str:
    if name not in fields:
        raise _BadRowError(f"this record has {_listed(fields)}, but not {name!r}. Check {flag}.")
    return name


def _listed(fields: dict[str, Any]) -> str:
    return ", ".join(f"{name!r:.40}" for name in islice(fields, 12)) or "no fields"


def _checked_text(value: Any) -> str:
    if value is None or (isinstance(value, str) and not value.strip()):
        raise _BadRowError("the text is empty. Fill it in, or remove the record.")
    if not isinstance(value, str):
        shown = "a list or an object" if isinstance(value, list | dict) else f"{value!r:.40}"
        raise _BadRowError(f"{shown} is not a text. Give each record one string.")
    return _checked_unicode(value)


def _checked_unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise _BadRowError("this record holds half a character. Correct it.") from None
    return text
