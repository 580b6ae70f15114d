"""Gemma 4's format: JSON's shapes, with bare keys and a token for a quote."""

import re
from collections.abc import Mapping
from typing import Any

from skipstone.chat.cursor import MAX_DEPTH, SPACE, Cursor, MalformedError, Reading, parse_json
from skipstone.chat.formats.base import Call, CallFormat, Schemas, read_name, to_json

_QUOTE = '<|"|>'
_KEY = re.compile(r"[^:,{}\[\]<]*")
_SCALAR = re.compile(r"[\w.+-]*")


class Gemma4(CallFormat):
    opening = "<|tool_call>"
    closing = "<tool_call|>"
    syntax = "gemma"
    quote = _QUOTE
    markers = ("<tool_call|>", _QUOTE)
    signature = r"<\|tool_call>call:probe\{"

    def read(self, cursor: Cursor, tools: Schemas) -> Reading[list[Call]]:
        yield from cursor.expect("call:")
        name = yield from read_name(cursor)
        arguments = yield from _value(cursor, 0)
        if not isinstance(arguments, dict):
            raise MalformedError
        yield from cursor.close("<tool_call|>")
        return [Call(name, arguments)]

    def begin(self, name: str) -> str:
        return f"{self.opening}call:{name}"

    def arguments(self, values: Mapping[str, Any]) -> str:
        return _serialize(values)


def _value(cursor: Cursor, depth: int) -> Reading[Any]:
    if depth > MAX_DEPTH:
        raise MalformedError
    yield from cursor.run(SPACE)
    opening = yield from cursor.accept(_QUOTE, "{", "[")
    if opening is None:
        word = yield from cursor.run(_SCALAR)
        return None if word == "None" else parse_json(word)  # Some templates print it so.
    if opening == _QUOTE:
        return (yield from cursor.until(_QUOTE))
    closing = "}" if opening == "{" else "]"
    keys, items = [], []
    yield from cursor.run(SPACE)
    mark = yield from cursor.accept(closing)
    while mark != closing:
        if opening == "{":
            keys.append((yield from _key(cursor)))
        items.append((yield from _value(cursor, depth + 1)))
        mark = yield from cursor.expect(",", closing)
    return dict(zip(keys, items, strict=True)) if opening == "{" else items


def _key(cursor: Cursor) -> Reading[str]:
    yield from cursor.run(SPACE)
    if (yield from cursor.accept(_QUOTE)):
        key = yield from cursor.until(_QUOTE)
    else:
        key = (yield from cursor.run(_KEY)).rstrip()
    yield from cursor.expect(":")
    return key


def _serialize(value: Any) -> str:
    if isinstance(value, str):
        return _QUOTE + value + _QUOTE
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_serialize(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_serialize, value)) + "]"
    return to_json(value)
