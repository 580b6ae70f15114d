"""The formats whose arguments are JSON."""

import secrets
from collections.abc import Callable, Container
from functools import partial

from skipstone.chat.cursor import SPACE, Cursor, Emit, MalformedError, Reading
from skipstone.chat.formats.base import CallFormat, CallSink, Schemas, read_name, to_json
from skipstone.chat.formats.values import copy_items, copy_json, read_key, read_string


class Hermes(CallFormat):
    opening = "<tool_call>"
    closing = "}\n</tool_call>"
    separator = "\n"
    markers = ("</tool_call>",)
    signature = r'<tool_call>\s*\[?\{"name": ?"probe"'

    def read(self, cursor: Cursor, tools: Schemas, sink: CallSink) -> Reading[None]:
        yield from _read_calls(cursor, sink)
        yield from cursor.close("</tool_call>")

    def begin(self, name: str) -> str:
        return "<tool_call>\n" + _object_head(name, "arguments")


class Llama3(CallFormat):
    opening = "<|python_tag|>"
    bare = True
    closing = "}"
    separator = "; "
    ends = ("<|eom_id|>",)
    signature = r'\{"name": "probe", "parameters"'

    def read(self, cursor: Cursor, tools: Schemas, sink: CallSink) -> Reading[None]:
        yield from _read_calls(cursor, sink, names=tools)  # An answer may be JSON with a "name".
        if (yield from cursor.matches(cursor.expect(";"))):
            yield from cursor.expect(";")

    def begin(self, name: str) -> str:
        return _object_head(name, "parameters")


class Mistral(CallFormat):
    opening = "[TOOL_CALLS]"
    markers = ("[ARGS]", "[CALL_ID]")
    signature = r"\[TOOL_CALLS\]probe"

    def read(self, cursor: Cursor, tools: Schemas, sink: CallSink) -> Reading[None]:
        yield from cursor.run(SPACE)
        if (yield from cursor.peek()) == "[":
            yield from _read_calls(cursor, sink)
            return
        name = yield from read_name(cursor)
        if (yield from cursor.accept("[CALL_ID]")):
            yield from read_name(cursor)
        yield from cursor.accept("[ARGS]")
        yield from copy_object(cursor, partial(sink.start, name), sink.write)
        sink.finish()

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
    """Each call is a turn of its own, so the role's token precedes all but a reply's first."""

    opening = "<|assistant|>"
    bare = True
    opening_starts_turn = True
    separator = opening
    ends = ("<|observation|>",)
    signature = r"probe ?\n\{"  # GLM-4-0414's template has the space.

    def read(self, cursor: Cursor, tools: Schemas, sink: CallSink) -> Reading[None]:
        lines = {name + end: name for name in tools for end in ("\n", " \n")}
        name = lines[(yield from cursor.expect(*lines))]
        yield from copy_object(cursor, partial(sink.start, name), sink.write)
        sink.finish()

    def begin(self, name: str) -> str:
        return f"{name}\n"


def _object_head(name: str, key: str) -> str:
    return f'{{"name": {to_json(name)}, "{key}": '


def _read_calls(
    cursor: Cursor, sink: CallSink, names: Container[str] | None = None
) -> Reading[None]:
    """Read an object that is a call, or a list of them. `names` limits which tools they call."""
    in_list = (yield from cursor.expect("{", "[")) == "["
    while True:
        if in_list:
            yield from cursor.expect("{")
        yield from _CallObject(cursor, sink, names).read()
        if not in_list or (yield from cursor.expect(",", "]")) == "]":
            return


class _CallObject:
    """Reads the rest of `{"name": ..., "arguments": ...}`, whose keys may come in any order."""

    def __init__(self, cursor: Cursor, sink: CallSink, names: Container[str] | None) -> None:
        self._cursor = cursor
        self._sink = sink
        self._names = names
        self._name: str | None = None
        self._has_arguments = False
        self._early: list[str] = []  # Arguments that came before the name.
        self._started = False

    def read(self) -> Reading[None]:
        cursor, has_other_keys, mark = self._cursor, False, ","
        while mark == ",":
            key = yield from read_key(cursor)
            if key == "name":
                yield from self._read_name()
            elif key in ("arguments", "parameters"):
                yield from self._read_arguments()
            else:
                has_other_keys |= key not in ("id", "type")
                yield from copy_json(cursor, lambda _: None)
            mark = yield from cursor.expect(",", "}")
        # With no arguments, the other keys may be meant as those, and would be lost.
        if self._name is None or (has_other_keys and not self._has_arguments):
            raise MalformedError
        self._start()
        self._sink.finish()

    def _read_name(self) -> Reading[None]:
        pieces: list[str] = []
        yield from self._cursor.expect('"')
        yield from read_string(self._cursor, pieces.append)
        name = "".join(pieces)
        unknown = self._names is not None and name not in self._names
        if not name or unknown or (self._started and name != self._name):
            raise MalformedError
        self._name = name
        if self._has_arguments:
            self._start()

    def _read_arguments(self) -> Reading[None]:
        if self._has_arguments:  # The first ones may have been sent, and cannot be replaced.
            raise MalformedError
        self._has_arguments = True
        cursor = self._cursor
        emit = self._early.append if self._name is None else self._sink.write
        yield from cursor.run(SPACE)
        if (yield from cursor.accept('"')):  # As in OpenAI's API, which models have read about.
            yield from _copy_quoted_object(cursor, self._start, emit)
        elif not (yield from cursor.accept("null")):
            yield from copy_object(cursor, self._start, emit)

    def _start(self) -> None:
        if self._name is not None and not self._started:
            self._started = True
            self._sink.start(self._name)
            self._sink.write("".join(self._early))


def copy_object(cursor: Cursor, on_open: Callable[[], None], emit: Emit) -> Reading[None]:
    """Read a JSON object, and pass on what is between its braces."""
    yield from cursor.expect("{")
    on_open()
    yield from copy_items(cursor, emit, "}")


def _copy_quoted_object(cursor: Cursor, on_open: Callable[[], None], emit: Emit) -> Reading[None]:
    """Read the rest of a string that holds a JSON object. A second cursor reads what it spells."""
    inner = Cursor()
    is_whole: bool | None = None  # None until the inner reader is done.

    def read_inner() -> Reading[None]:
        nonlocal is_whole
        try:
            yield from copy_object(inner, on_open, emit)
            yield from inner.run(SPACE)
            is_whole = not (yield from inner.peek())
        except MalformedError:
            is_whole = False  # To raise now would stop the outer cursor wherever a delta ended.

    def feed(text: str) -> None:
        if is_whole is None:
            inner.feed(text)
            next(reader, None)

    reader = read_inner()
    yield from read_string(cursor, feed)
    inner.ended = True
    feed("")
    if not is_whole:
        raise MalformedError
