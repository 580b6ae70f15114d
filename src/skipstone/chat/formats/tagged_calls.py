"""The formats that put each argument between tags, as bare text that the tool's schema types."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

from skipstone.chat.cursor import Cursor, MalformedError, Reading, parse_json
from skipstone.chat.formats.base import Call, CallFormat, Schemas, read_name, to_json

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # Templates print these.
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

    @abstractmethod
    def tags(self, key: str) -> tuple[str, str]:
        """The text before an argument's value, and the text after it."""

    def arguments(self, values: Mapping[str, Any]) -> str:
        return "".join(_unquoted(value).join(self.tags(key)) for key, value in values.items())


class QwenXml(TaggedFormat):
    closing = "</function>\n</tool_call>"
    separator = "\n"
    markers = ("</tool_call>", "<function=", "</function>", "<parameter=", "</parameter>")
    signature = r"<tool_call>\s*<function=probe>"

    def read(self, cursor: Cursor, tools: Schemas) -> Reading[list[Call]]:
        calls = []
        tag = yield from cursor.expect("<function=")
        while tag == "<function=":
            name = yield from read_name(cursor)
            yield from cursor.expect(">")
            arguments = {}
            while (yield from cursor.expect("<parameter=", "</function>")) == "<parameter=":
                key = yield from cursor.until(">")
                text = yield from cursor.until("</parameter>")
                text = text.removeprefix("\n").removesuffix("\n")
                arguments[key] = _typed_value(text, tools.get(name, {}), key)
            calls.append(Call(name, arguments))
            tag = yield from cursor.close("</tool_call>", "<function=")
        return calls

    def begin(self, name: str) -> str:
        return f"<tool_call>\n<function={name}>\n"

    def tags(self, key: str) -> tuple[str, str]:
        return f"<parameter={key}>\n", "\n</parameter>\n"


class Glm47(TaggedFormat):
    """GLM-4.5 differs only in having newlines between the tags."""

    closing = "</tool_call>"
    markers = ("</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
    signature = r"<tool_call>probe\s*<arg_key>"

    def read(self, cursor: Cursor, tools: Schemas) -> Reading[list[Call]]:
        name = yield from read_name(cursor)
        arguments = {}
        while (yield from cursor.close("</tool_call>", "<arg_key>")) == "<arg_key>":
            key = yield from cursor.until("</arg_key>")
            yield from cursor.expect("<arg_value>")
            text = yield from cursor.until("</arg_value>")
            arguments[key] = _typed_value(text, tools.get(name, {}), key)
        return [Call(name, arguments)]

    def begin(self, name: str) -> str:
        return self.opening + name

    def tags(self, key: str) -> tuple[str, str]:
        return f"<arg_key>{key}</arg_key><arg_value>", "</arg_value>"


def _unquoted(value: Any) -> str:
    return value if isinstance(value, str) else to_json(value)


def _typed_value(text: str, schema: Mapping[str, Any], key: str) -> Any:
    """The JSON value that the text spells, unless the schema wants it as a string."""
    try:
        value = parse_json(_PYTHON_WORDS.get(text.strip(), text))
    except MalformedError:
        return text
    properties = schema.get("properties")
    types = _types(properties.get(key), schema) if isinstance(properties, Mapping) else set()
    if isinstance(value, str) or ("string" in types and not types & _JSON_TYPES[type(value)]):
        return text
    return value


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
