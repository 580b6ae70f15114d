"""The parts into which a reply is split."""

import json
from typing import NamedTuple, TypeAlias

from skipstone.chat.cursor import Cursor
from skipstone.chat.formats.base import Call


class Reasoning(NamedTuple):
    text: str


class Content(NamedTuple):
    text: str


class CallName(NamedTuple):
    """Starts a tool call. `Arguments` follow, then the whole `Call` or an `Interruption`."""

    name: str


class Arguments(NamedTuple):
    """A piece of JSON. The last brace comes with the `Call`, so an unfinished call never parses."""

    text: str


class Interruption(NamedTuple):
    """Ends a call that is cut short or malformed."""

    name: str


Part: TypeAlias = Reasoning | Content | CallName | Arguments | Call | Interruption


class CallParts:
    """The `CallSink` that adds a reply's calls to its parts."""

    def __init__(self, parts: list[Part], cursor: Cursor, *, one_call: bool) -> None:
        self._parts = parts
        self._cursor = cursor
        self._one_call = one_call
        self._name: str | None = None  # Of the call that is open.
        self._pieces: list[str] = []  # Of its arguments.
        self._flushed = 0  # How many of those are among the parts.
        self.count = 0  # Of the calls that have started, even if they are dropped.
        self.end = 0  # The cursor's position after the last whole call.

    def start(self, name: str) -> None:
        self.count += 1
        self._name, self._pieces, self._flushed = name, ["{"], 0
        self._add(CallName(name))

    def write(self, text: str) -> None:
        if text:
            self._pieces.append(text)

    def finish(self) -> None:
        assert self._name is not None
        self.write("}")
        self.flush()
        self._add(Call(self._name, json.loads("".join(self._pieces))))
        self._name, self.end = None, self._cursor.position

    def interrupt(self) -> bool:
        """End the open call, and return whether there was one."""
        if self._name is None:
            return False
        self.flush()
        self._add(Interruption(self._name))
        self._name = None
        return True

    def flush(self) -> None:
        """Add what has been written since the last time, as one part."""
        if self._flushed < len(self._pieces):
            self._add(Arguments("".join(self._pieces[self._flushed :])))
            self._flushed = len(self._pieces)

    def _add(self, part: Part) -> None:
        if self.count == 1 or not self._one_call:
            self._parts.append(part)
