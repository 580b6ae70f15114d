"""The formats that put each argument between tags, as bare text that the tool's schema types."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

from skipstone.chat.cursor import SPACE, Cursor, Emit, MalformedError, Reading, parse_json
from skipstone.chat.formats.base import CallFormat, CallSink, Schemas, read_name, to_json
from skipstone.chat.formats.values import SCALAR, copy_bare_string, copy_json

# Characters of an array or object that wait, so that a short one that is not JSON, such as Python's
# `['a']`, can still be given as a string.
_HELD_LENGTH = 128
# Templates print Python's words as well as JSON's.
_WORDS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
_JSON_TYPES: dict[type, set[str]] = {
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


class TaggedFormat(CallFormat):
    opening = "<tool_call>"
    syntax = "tagged"
    value_closings: tuple[str, ...]  # The ways to write the marker that ends a value, bare last.

    @abstractmethod
    def tags(self, key: str) -> tuple[str, str]:
        """The text before an argument's value, and the text after it."""

    def arguments(self, values: Mapping[str, Any]) -> str:
        return "".join(_unquoted(value).join(self.tags(key)) for key, value in values.items())

    @abstractmethod
    def _after_value(self, cursor: Cursor) -> Reading[None]:
        """Read what may follow a value's closing marker: another argument, or the call's end."""

    def _copy_argument(
        self, cursor: Cursor, emit: Emit, schema: Mapping[str, Any], key: str
    ) -> Reading[None]:
        """Read a value: as the JSON that it spells, unless the schema wants it as a string."""
        emit(f"{to_json(key)}: ")
        properties = schema.get("properties")
        types = _types(properties.get(key), schema) if isinstance(properties, Mapping) else set()
        if types != {"string"} and (yield from self._copy_if_json(cursor, emit, types)):
            return
        yield from copy_bare_string(
            cursor, emit, self.value_closings, lambda: self._after_value(cursor)
        )

    def _copy_if_json(self, cursor: Cursor, emit: Emit, types: set[str]) -> Reading[bool]:
        """Read a value that is not a string. If it is one after all, read nothing."""
        start = cursor.position
        # What may yet prove to be a string has to wait for its end.
        held = _HeldText(emit, _HELD_LENGTH if types and "string" not in types else math.inf)
        try:
            yield from _copy_non_string(cursor, held.add, types)
            yield from cursor.expect(self.value_closings[-1])
            if not (yield from cursor.matches(self._after_value(cursor))):
                raise MalformedError
        except MalformedError:
            if held.released:
                raise
            cursor.rewind(start)
            return False
        held.release()
        return True


class QwenXml(TaggedFormat):
    closing = "</function>\n</tool_call>"
    separator = "\n"
    markers = ("</tool_call>", "<function=", "</function>", "<parameter=", "</parameter>")
    value_closings = ("\n</parameter>", "</parameter>")
    signature = r"<tool_call>\s*<function=probe>"

    def read(self, cursor: Cursor, tools: Schemas, sink: CallSink) -> Reading[None]:
        tag = yield from cursor.expect("<function=")
        while tag == "<function=":
            name = yield from read_name(cursor)
            yield from cursor.expect(">")
            sink.start(name)
            comma = ""
            while (yield from cursor.expect("<parameter=", "</function>")) == "<parameter=":
                key = yield from cursor.until(">")
                yield from cursor.accept("\n")
                sink.write(comma)
                yield from self._copy_argument(cursor, sink.write, tools.get(name, {}), key)
                comma = ", "
            sink.finish()
            tag = yield from cursor.close("</tool_call>", "<function=")

    def _after_value(self, cursor: Cursor) -> Reading[None]:
        if (yield from cursor.expect("<parameter=", "</function>")) == "</function>":
            yield from cursor.close("</tool_call>", "<function=")

    def begin(self, name: str) -> str:
        return f"<tool_call>\n<function={name}>\n"

    def tags(self, key: str) -> tuple[str, str]:
        return f"<parameter={key}>\n", "\n</parameter>\n"


class Glm47(TaggedFormat):
    """GLM-4.5 differs only in having newlines between the tags."""

    closing = "</tool_call>"
    markers = ("</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
    value_closings = ("</arg_value>",)
    ends = ("<|observation|>",)
    signature = r"<tool_call>probe\s*<arg_key>"

    def read(self, cursor: Cursor, tools: Schemas, sink: CallSink) -> Reading[None]:
        name = yield from read_name(cursor)
        # In prose about the marker any word passes for a name, so only a tool's may end the reply.
        read_tag = cursor.close if name in tools else cursor.expect
        tag = yield from read_tag("</tool_call>", "<arg_key>")
        sink.start(name)
        comma = ""
        while tag == "<arg_key>":
            key = yield from cursor.until("</arg_key>")
            yield from cursor.expect("<arg_value>")
            sink.write(comma)
            yield from self._copy_argument(cursor, sink.write, tools.get(name, {}), key)
            tag, comma = (yield from cursor.close("</tool_call>", "<arg_key>")), ", "
        sink.finish()

    def _after_value(self, cursor: Cursor) -> Reading[None]:
        yield from cursor.close("</tool_call>", "<arg_key>")

    def begin(self, name: str) -> str:
        return self.opening + name

    def tags(self, key: str) -> tuple[str, str]:
        return f"<arg_key>{key}</arg_key><arg_value>", "</arg_value>"


def _unquoted(value: Any) -> str:
    return value if isinstance(value, str) else to_json(value)


class _HeldText:
    """Keeps pieces of text back, until they pass a length or are released."""

    def __init__(self, emit: Emit, max_length: float) -> None:
        self._emit = emit
        self._room = max_length
        self._pieces: list[str] = []
        self.released = False

    def add(self, text: str) -> None:
        self._pieces.append(text)
        self._room -= len(text)
        if self._room < 0:
            self.release()

    def release(self) -> None:
        self._emit("".join(self._pieces))
        self._pieces, self.released = [], True


def _copy_non_string(cursor: Cursor, emit: Emit, types: set[str]) -> Reading[None]:
    """Read JSON of any type but a string. Where a string would fit, it must fit the types too."""

    def check(kind: type) -> None:
        if "string" in types and not types & _JSON_TYPES[kind]:
            raise MalformedError

    yield from cursor.run(SPACE)
    if (first := (yield from cursor.peek())) in ("{", "["):
        check(dict if first == "{" else list)
        yield from copy_json(cursor, emit)
        return
    if first == "-" or first.isdigit():
        check(int)  # Before the word is read, which may be a long string of hex digits.
        value = parse_json((yield from cursor.run(SCALAR)))
    else:
        value = _WORDS[(yield from cursor.expect(*_WORDS))]
    check(type(value))
    emit(to_json(value))


def _types(schema: Any, root: Mapping[str, Any]) -> set[str]:
    """The types that a schema names, through unions and references. A client wrote it."""
    types: set[str] = set()
    pending, seen = [schema], set()
    while pending:
        node = pending.pop()
        if not isinstance(node, Mapping) or id(node) in seen:
            continue
        seen.add(id(node))
        types.update(name for name in _as_list(node.get("type")) if isinstance(name, str))
        for value in _as_list(node.get("enum")) + _as_list(node.get("const")):
            types |= _JSON_TYPES.get(type(value), set())
        for keyword in ("anyOf", "oneOf", "allOf"):
            pending += _as_list(node.get(keyword))
        if isinstance(reference := node.get("$ref"), str):
            target: Any = root
            for step in reference.split("/")[1:]:
                target = target.get(step) if isinstance(target, Mapping) else None
            pending.append(target)
    return types


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
