"""Gemma 4's format: JSON's shapes, with bare keys and a token for a quote."""

import re
from collections.abc import Mapping
from typing import Any

from skipstone.chat.cursor import SPACE, Cursor, Emit, Reading, parse_json
from skipstone.chat.formats.base import CallFormat, CallSink, Schemas, read_name, to_json
from skipstone.chat.formats.values import (
    SCALAR,
    copy_bare_string,
    copy_listed,
    escaping,
    read_string,
)

_QUOTE = '<|"|>'
_KEY = re.compile(r"[^:,{}\[\]<]*")


class Gemma4(CallFormat):
    opening = "<|tool_call>"
    closing = "<tool_call|>"
    syntax = "gemma"
    quote = _QUOTE
    markers = ("<tool_call|>", _QUOTE)
    ends = ("<|tool_response>",)
    ends_reasoning = True
    signature = r"<\|tool_call>call:probe\{"

    def read(self, cursor: Cursor, tools: Schemas, sink: CallSink) -> Reading[None]:
        yield from cursor.expect("call:")
        name = yield from read_name(cursor)
        yield from cursor.expect("{")
        sink.start(name)
        yield from _copy_items(cursor, sink.write, "}")
        sink.finish()
        yield from cursor.close(self.closing)

    def begin(self, name: str) -> str:
        return f"{self.opening}call:{name}"

    def arguments(self, values: Mapping[str, Any]) -> str:
        return _serialize(values)


def _copy_items(cursor: Cursor, emit: Emit, closings: str) -> Reading[None]:
    """Read the rest of an object or array. `closings` ends all that are open, innermost first."""
    return copy_listed(
        cursor, emit, closings[0], len(closings), _key, lambda: _copy_value(cursor, emit, closings)
    )


def _copy_value(cursor: Cursor, emit: Emit, closings: str) -> Reading[None]:
    start = yield from _start_of_value(cursor)
    if start == _QUOTE:
        yield from copy_bare_string(cursor, emit, (_QUOTE,), lambda: _after_value(cursor, closings))
        return
    emit(start)
    if start == '"':  # The model sometimes falls back on JSON's strings.
        yield from read_string(cursor, escaping(emit))
        emit(start)
    elif closing := {"{": "}", "[": "]"}.get(start):
        yield from _copy_items(cursor, emit, closing + closings)
        emit(closing)


def _start_of_value(cursor: Cursor) -> Reading[str]:
    """The mark that opens a string, an object or an array; or any other value whole, as JSON."""
    yield from cursor.run(SPACE)
    if opening := (yield from cursor.accept(_QUOTE, '"', "{", "[")):
        return opening
    word = yield from cursor.run(SCALAR)
    return to_json(None if word == "None" else parse_json(word))  # Some templates print it so.


def _after_value(cursor: Cursor, closings: str) -> Reading[None]:
    """Read what may follow a value: the start of another, or the call's end."""
    for closing in closings:
        if (yield from cursor.expect(",", closing)) == ",":
            if closing == "}":
                yield from _key(cursor)
            yield from _start_of_value(cursor)
            return
    yield from cursor.close(Gemma4.closing)


def _key(cursor: Cursor) -> Reading[str]:
    yield from cursor.run(SPACE)
    # The model quotes a key that is not an identifier, in any of three ways.
    if quote := (yield from cursor.accept(_QUOTE, '"', "'")):
        key = yield from cursor.until(quote)
    else:
        key = (yield from cursor.run(_KEY)).rstrip()
    yield from cursor.expect(":")
    return key


def is_bare_key(key: str) -> bool:
    """Whether the key reads back the same without quotes."""
    return bool(key and key == key.strip() and _KEY.fullmatch(key) and key[0] not in "\"'")


def _spelt(key: str) -> str:
    return key if is_bare_key(key) else _QUOTE + key + _QUOTE


def _serialize(value: Any) -> str:
    if isinstance(value, str):
        return _QUOTE + value + _QUOTE
    if isinstance(value, Mapping):
        return (
            "{" + ",".join(f"{_spelt(key)}:{_serialize(item)}" for key, item in value.items()) + "}"
        )
    if isinstance(value, list):
        return "[" + ",".join(map(_serialize, value)) + "]"
    return to_json(value)
