"""JSON Lines, a line at a time: a file of any size, in which a broken line spoils no other."""

import codecs
import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from skipstone.datafiles.records import Record
from skipstone.datafiles.text import DataFileError

_SAMPLED_LINES = 20
_COMMENTS = (b"#", b"//", b"```")


@dataclass(frozen=True)
class Unreadable:
    """Stands in for the record of a broken line."""

    problem: str


def is_json_lines(file: Path) -> bool:
    """Whether it has several lines, and at least half of the first few are whole records."""
    suffix, head = file.suffix.lower(), list(islice(_lines(file), _SAMPLED_LINES))
    if len(head) < 2 or suffix in (".csv", ".tsv"):
        return False
    named = suffix in (".jsonl", ".ndjson")
    kinds = (dict, list, str) if named else (dict,)
    whole = sum(isinstance(_decode(data), kinds) for _, data in head)
    return 2 * whole >= len(head) and (named or head[0][1].startswith(b"{"))


def read_json_lines(file: Path) -> Iterator[Record]:
    return ((number, _decode(data)) for number, data in _lines(file))


def _lines(file: Path) -> Iterator[tuple[int, bytes]]:
    try:
        with file.open("rb") as stream:
            for number, line in enumerate(stream, 1):
                data = line.removeprefix(codecs.BOM_UTF8).strip()  # Joined files keep their marks.
                if data and not data.startswith(_COMMENTS):
                    yield number, data
    except OSError as error:
        raise DataFileError(f"Cannot read {file}: {error.strerror}. Check the path.") from error


def _decode(data: bytes) -> Any:
    try:
        return json.loads(data.decode())
    except UnicodeDecodeError:
        return Unreadable("this is not Unicode text. Save it as UTF-8.")
    except json.JSONDecodeError as error:
        return Unreadable(
            f"this is not valid JSON at column {error.colno} ({error.msg}). Put one whole record "
            "on each line."
        )
    except (RecursionError, ValueError):
        return Unreadable("this JSON is too deep, or has too long a number. Correct it.")
