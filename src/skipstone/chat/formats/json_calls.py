"""The formats whose arguments are JSON."""

import secrets
from typing import Any

from skipstone.chat.cursor import SPACE, Cursor, MalformedError, Reading, parse_json
from skipstone.chat.formats.base import Call, CallFormat, Schemas, read_name, to_json


class Hermes(CallFormat):
    opening = "<tool_call>"
    closing = "}\n</tool_call>"
    separator = "\n"
    markers = ("</tool_call>",)
    signature = r'<tool_call>\s*\[?\{"name": ?"probe"'

    def read(self, cursor: Cursor, tools: Schemas) -> Reading[list[Call]]:
        calls = _calls((yield from cursor.json()))
        yield from cursor.close("</tool_call>")
        return calls

    def begin(self, name: str) -> str:
        return "<tool_call>\n" + _object_head(name, "arguments")


class Llama3(CallFormat):
    opening = "<|python_tag|>"
    bare = True
    closing = "}"
    separator = "; "
    signature = r'\{"name": "probe", "parameters"'

    def read(self, cursor: Cursor, tools: Schemas) -> Reading[list[Call]]:
        calls = _calls((yield from cursor.json()))
        if not all(call.name in tools for call in calls):  # An answer may be JSON with a "name".
            raise MalformedError
        end = cursor.at
        yield from cursor.run(SPACE)
        if not (yield from cursor.accept(";")):
            cursor.at = end
        return calls

    def begin(self, name: str) -> str:
        return _object_head(name, "parameters")


class Mistral(CallFormat):
    opening = "[TOOL_CALLS]"
    markers = ("[ARGS]", "[CALL_ID]")
    signature = r"\[TOOL_CALLS\]probe"

    def read(self, cursor: Cursor, tools: Schemas) -> Reading[list[Call]]:
        yield from cursor.run(SPACE)
        if (yield from cursor.peek()) == "[":
            return _calls((yield from cursor.json()))
        name = yield from read_name(cursor)
        if (yield from cursor.accept("[CALL_ID]")):
            yield from read_name(cursor)
        yield from cursor.accept("[ARGS]")
        return [_call(name, (yield from cursor.json()))]

    def begin(self, name: str) -> str:
        return f"{self.opening}{name}[ARGS]"

    def new_id(self) -> str:
        return secrets.token_hex(5)[:9]  # Mistral's templates refuse any other length.


class MistralArray(Mistral):
    """Before version 11 of Mistral's tokenizer."""

    closing = "}]"
    signature = r'\[TOOL_CALLS\] ?\[\{"name": ?"probe"'

    def begin(self, name: str) -> str:
        return f"{self.opening}[{_object_head(name, 'arguments')}"


class Glm4(CallFormat):
    bare = True
    separator = None
    signature = r"probe\n\{"

    def read(self, cursor: Cursor, tools: Schemas) -> Reading[list[Call]]:
        line = yield from cursor.expect(*(f"{name}\n" for name in tools))
        return [_call(line[:-1], (yield from cursor.json()))]

    def begin(self, name: str) -> str:
        return f"{name}\n"


def _object_head(name: str, key: str) -> str:
    return f'{{"name": {to_json(name)}, "{key}": '


def _calls(value: Any) -> list[Call]:
    items = value if isinstance(value, list) else [value]
    if not items or not all(isinstance(item, dict) for item in items):
        raise MalformedError
    return [_call(item.get("name"), _arguments(item)) for item in items]


def _arguments(item: dict[str, Any]) -> Any:
    for key in ("arguments", "parameters"):
        if key in item:
            return {} if item[key] is None else item[key]
    if item.keys() - {"name", "id", "type"}:  # Arguments under another key would be lost.
        raise MalformedError
    return {}


def _call(name: Any, arguments: Any) -> Call:
    if isinstance(arguments, str):  # As in OpenAI's API, which models have read a lot about.
        arguments = parse_json(arguments)
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        raise MalformedError
    return Call(name, arguments)
