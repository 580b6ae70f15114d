"""Reads the values in a call's arguments, and passes them on as JSON while they are written.

The pieces join to what `to_json` gives for the whole value, however the model spaced and escaped
it. The exception is an object that repeats a key: a piece cannot be taken back, so both stay.
"""

import re
from collections.abc import Callable

from skipstone.chat.cursor import (
    MAX_DEPTH,
    SPACE,
    Cursor,
    Emit,
    MalformedError,
    Reading,
    parse_json,
)
from skipstone.chat.formats.base import to_json

SCALAR = re.compile(r"[\w.+-]*")  # A number or a word, such as `true`.

_UNESCAPED = re.compile(r'[^"\\]*')
_ESCAPES = dict(zip('"\\/bfnrt', '"\\/\b\f\n\r\t', strict=True))
_HEX_DIGITS = "0123456789abcdefABCDEF"


def copy_json(cursor: Cursor, emit: Emit, depth: int = 0) -> Reading[None]:
    """Read any JSON value."""
    yield from cursor.run(SPACE)
    opening = yield from cursor.accept('"', "{", "[")
    if opening is None:
        emit(to_json(parse_json((yield from cursor.run(SCALAR)))))
        return
    emit(opening)
    if opening == '"':
        yield from read_string(cursor, escaping(emit))
        emit('"')
    else:
        closing = "}" if opening == "{" else "]"
        yield from copy_items(cursor, emit, closing, depth + 1)
        emit(closing)


def copy_items(cursor: Cursor, emit: Emit, closing: str, depth: int = 1) -> Reading[None]:
    """Read the rest of a JSON object or array that has opened. `closing` is not passed on."""
    return copy_listed(
        cursor, emit, closing, depth, read_key, lambda: copy_json(cursor, emit, depth)
    )


def copy_listed(
    cursor: Cursor,
    emit: Emit,
    closing: str,
    depth: int,
    key_reader: Callable[[Cursor], Reading[str]],
    copy_value: Callable[[], Reading[None]],
) -> Reading[None]:
    """As `copy_items`, for a syntax that has JSON's punctuation but its own keys and values."""
    if depth > MAX_DEPTH:
        raise MalformedError
    yield from cursor.run(SPACE)
    mark = yield from cursor.accept(closing)
    while mark != closing:
        if mark:
            emit(", ")
        if closing == "}":
            emit(f"{to_json((yield from key_reader(cursor)))}: ")
        yield from copy_value()
        mark = yield from cursor.expect(",", closing)


def read_key(cursor: Cursor) -> Reading[str]:
    """Read a JSON object's key and its colon."""
    pieces: list[str] = []
    yield from cursor.expect('"')
    yield from read_string(cursor, pieces.append)
    yield from cursor.expect(":")
    return "".join(pieces)


def read_string(cursor: Cursor, emit: Emit) -> Reading[None]:
    """Read the rest of a JSON string that has opened, and pass on the text that it stands for."""
    while True:
        yield from cursor.stream_run(_UNESCAPED, emit)
        if (yield from cursor.expect('"', "\\")) == '"':
            return
        if letter := (yield from cursor.accept(*_ESCAPES)):
            emit(_ESCAPES[letter])
            continue
        escape = "\\" + (yield from _read_code_unit(cursor))
        if 0xD800 <= int(escape[2:], 16) < 0xDC00 and (yield from cursor.accept("\\")):
            escape += "\\" + (yield from _read_code_unit(cursor))  # A surrogate pair's second half.
        emit(parse_json(f'"{escape}"'))


def _read_code_unit(cursor: Cursor) -> Reading[str]:
    """Such as `u00e9`."""
    text = ""
    for allowed in ("u", *[_HEX_DIGITS] * 4):
        if (character := (yield from cursor.accept(*allowed))) is None:
            raise MalformedError
        text += character
    return text


def copy_bare_string(
    cursor: Cursor, emit: Emit, closings: tuple[str, ...], follower: Callable[[], Reading[object]]
) -> Reading[None]:
    """Read a string that has no escapes, through its closing marker.

    Such a string has no way to quote that marker. So the marker ends it only if `follower` can read
    what comes next, and is otherwise part of the string.
    """
    emit_text = escaping(emit)
    emit('"')
    while marker := (yield from cursor.stream_until(closings, emit_text)):
        if (yield from cursor.matches(follower())):
            emit('"')
            return
        emit_text(marker)
    raise MalformedError


def escaping(emit: Emit) -> Emit:
    """Passes text on as the inside of a JSON string."""
    return lambda text: emit(to_json(text)[1:-1])
