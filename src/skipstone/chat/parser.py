"""Splits a reply into reasoning, content and tool calls, as it arrives."""

from collections.abc import Callable
from types import MappingProxyType
from typing import NamedTuple, TypeAlias

from skipstone.chat.cursor import SPACE, Cursor, MalformedError, Reading
from skipstone.chat.formats import ReasoningFormat
from skipstone.chat.formats.base import Call, CallFormat, Schemas
from skipstone.chat.tools import NO_TOOLS, ToolSet

_BLANKS = " \t\r\n"


class Reasoning(NamedTuple):
    text: str


class Content(NamedTuple):
    text: str


Part: TypeAlias = Reasoning | Content | Call


class ReplyFormat(NamedTuple):
    """How the replies to one prompt mark their reasoning and their tool calls."""

    reasoning: ReasoningFormat | None = None
    starts_in_reasoning: bool = False  # Whether the prompt has opened the reasoning.
    call_format: CallFormat | None = None
    schemas: Schemas = MappingProxyType({})
    tool_set: ToolSet = NO_TOOLS  # For a constraint to enforce. The parser reads whatever comes.
    one_call: bool = False  # Whether calls after the first are dropped.


class ReplyParser:
    """Reads one reply. No part is ever retracted, so a tool call is given only once it is whole.

    Markers and the whitespace beside them are dropped. All other text comes out: a call that is
    malformed or cut short is content, markers included.
    """

    def __init__(self, reply_format: ReplyFormat) -> None:
        self._format = reply_format
        self._cursor = Cursor()
        self._parts: list[Part] = []
        self._reader = self._read()
        self._plain = reply_format.reasoning is None and reply_format.call_format is None
        self._trimming = False  # Whether whitespace here would be the gap after a marker.
        self._has_content = False
        self.in_reasoning = reply_format.starts_in_reasoning
        self._called = False

    def push(self, text: str, finish_reason: str | None = None) -> list[Part]:
        if self._plain:
            return [Content(text)] if text else []
        cursor = self._cursor
        cursor.text += text
        cursor.ended, cursor.truncated = finish_reason is not None, finish_reason == "length"
        next(self._reader, None)
        parts, self._parts = self._parts, []
        return parts

    def _read(self) -> Reading[None]:
        if self._format.reasoning:
            yield from self._reasoning(self._format.reasoning)
        if self._format.call_format:
            yield from self._answer_with_calls(self._format.call_format)
        else:
            yield from self._text_before("", self._add_content)

    def _reasoning(self, markers: ReasoningFormat) -> Reading[None]:
        cursor = self._cursor
        yield from cursor.run(SPACE)
        if not (yield from cursor.accept(markers.opening)) and not self._format.starts_in_reasoning:
            cursor.at = 0
            return
        self.in_reasoning = self._trimming = True
        yield from cursor.run(SPACE)
        yield from self._text_before(markers.closing, self._add_reasoning)
        yield from cursor.run(SPACE)
        yield from cursor.accept(markers.closing)
        self.in_reasoning = False

    def _answer_with_calls(self, call_format: CallFormat) -> Reading[None]:
        cursor = self._cursor
        at_edge = True  # At the start, or after a call.
        while True:
            if at_edge and call_format.bare and (yield from self._calls(call_format, marked=False)):
                continue
            yield from self._text_before(call_format.opening, self._add_content)
            if at_edge := (yield from self._calls(call_format, marked=True)):
                continue
            gap = yield from cursor.run(SPACE)
            if not (yield from cursor.peek()):
                self._add_content("" if self._called else gap)
                return
            yield from cursor.accept(call_format.opening)  # No call follows it, so it is text.
            self._add_content(gap + call_format.opening)

    def _calls(self, call_format: CallFormat, *, marked: bool) -> Reading[bool]:
        """Read the tool calls that come next. If there are none, read nothing and return False."""
        cursor = self._cursor
        start = cursor.at
        try:
            if marked:
                yield from cursor.expect(call_format.opening)
            calls = yield from call_format.read(cursor, self._format.schemas)
        except MalformedError:
            cursor.at = start
            return False
        if self._format.one_call:
            calls = [] if self._called else calls[:1]
        self._parts += calls
        self._called, self._trimming = True, not self._has_content
        return True

    def _text_before(self, marker: str, emit: Callable[[str], None]) -> Reading[None]:
        """Pass text on, up to the whitespace before the marker or before the reply's end."""
        cursor = self._cursor
        while True:
            cursor.discard_read()
            text = cursor.text
            end = text.find(marker) if marker else -1
            done = end >= 0 or cursor.ended
            if end < 0:
                end = len(text) - (0 if cursor.ended else _overlap(text, marker))
            cursor.at = len(text[:end].rstrip(_BLANKS)) if marker else end
            emit(text[: cursor.at])
            if done:
                return
            yield

    def _add_reasoning(self, text: str) -> None:
        if text:
            self._parts.append(Reasoning(text))

    def _add_content(self, text: str) -> None:
        if text := text.lstrip(_BLANKS) if self._trimming else text:
            self._parts.append(Content(text))
            self._trimming, self._has_content = False, True


def _overlap(text: str, marker: str) -> int:
    """How many of the text's last characters may be the marker's first."""
    at = text.find(marker[:1], max(0, len(text) - len(marker) + 1))
    while 0 <= at < len(text) and not marker.startswith(text[at:]):
        at = text.find(marker[0], at + 1)
    return 0 if at < 0 else len(text) - at
