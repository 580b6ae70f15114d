"""What every tool-call format provides."""

import json
import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from skipstone.chat.cursor import SPACE, Cursor, MalformedError, Reading

Schemas: TypeAlias = Mapping[str, Mapping[str, Any]]  # Of each tool's parameters, by its name.

_NAME = re.compile(r"[^\s<>{}\[\]]*")
_ENCODER = json.JSONEncoder(ensure_ascii=False)  # `json.dumps` would build one for every piece.


class Call(NamedTuple):
    name: str
    arguments: Mapping[str, Any]


class CallSink(Protocol):
    """Takes each call from a format's reader, while the model writes it."""

    def start(self, name: str) -> None:
        """The text is certain to be a call, and its arguments have opened."""

    def write(self, text: str) -> None:
        """A piece of the arguments' JSON, which leaves out the object's own two braces."""

    def finish(self) -> None:
        """The arguments are whole."""


class CallFormat(ABC):
    """How one model family writes a tool call. It holds no state.

    A call is `begin(name)`, its arguments in the given `syntax`, and `closing`. A grammar that
    allows just that, with `separator` between calls, allows only what `read` reads.
    """

    opening = ""  # The marker that starts a call anywhere in a reply.
    bare = False  # Whether a call may lack it, at a reply's start or after another call.
    opening_starts_turn = False  # Whether plain text may follow it too. It is then never content.
    closing = ""
    separator: str | None = ""  # None if a reply holds one call at most.
    # "json" is an object. "tagged" is each value between `tags(key)`: a string bare, and any other
    # as JSON. "gemma" is an object with bare keys, and strings bare between two `quote` marks.
    syntax: Literal["json", "tagged", "gemma"] = "json"
    markers: tuple[str, ...] = ()  # All but `opening`. Any marker may be a special token.
    ends: tuple[str, ...] = ()  # Tokens with which the model stops to wait for its calls' results.
    ends_reasoning = False  # Whether the model may write `opening` with its reasoning still open.
    signature: str  # Matches a call of the tool `probe`, as this family's templates write it.

    @abstractmethod
    def read(self, cursor: Cursor, tools: Schemas, sink: CallSink) -> Reading[None]:
        """Read the calls that follow `opening` into the sink, or raise MalformedError."""

    @abstractmethod
    def begin(self, name: str) -> str:
        """The text of a call up to its arguments."""

    def arguments(self, values: Mapping[str, Any]) -> str:
        return to_json(values)

    def new_id(self) -> str:
        return f"call_{secrets.token_hex(12)}"

    def write(self, call: Call) -> str:
        return self.begin(call.name) + self.arguments(call.arguments) + self.closing


def read_name(cursor: Cursor) -> Reading[str]:
    yield from cursor.run(SPACE)
    if not (name := (yield from cursor.run(_NAME))):
        raise MalformedError
    return name


def to_json(value: Any) -> str:
    return _ENCODER.encode(value)
