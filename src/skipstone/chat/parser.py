"""Splits a reply into reasoning, content and tool calls, as it arrives."""

from collections.abc import Callable
from types import MappingProxyType
from typing import NamedTuple, TypeAlias

from skipstone.chat.cursor import SPACE, Cursor, MalformedError, Reading
from skipstone.chat.formats import ReasoningFormat
from skipstone.chat.formats.base import Call, CallFormat, Schemas
from skipstone.chat.tools import NO_OFFER, Offer

_BLANKS = " \t\r\n"


class Reasoning(NamedTuple):
    text: str


class Content(NamedTuple):
    text: str


Part: TypeAlias = Reasoning | Content | Call


class ReplyShape(NamedTuple):
    """What the replies to one prompt may hold."""

    reasoning: ReasoningFormat | None = None
    opened: bool = False  # Whether the prompt ends inside the reasoning.
    calls: CallFormat | None = None
    tools: Schemas = MappingProxyType({})
    offer: Offer = NO_OFFER  # For a constraint to enforce. The parser reads whatever comes.
    one_call: bool = False  # Whether calls after the first are dropped.


class ReplyParser:
    """Reads one reply. Nothing that it gives out is taken back, so a call comes out whole.

    Markers and the whitespace beside them are dropped. All other text comes out: a call that is
    malformed or cut short is content, markers included.
    """

    def __init__(self, shape: ReplyShape) -> None:
        self._shape = shape
        self._cursor = Cursor()
        self._parts: list[Part] = []
        self._reader = self._read()
        self._plain = shape.reasoning is None and shape.calls is None
        self._trimming = False  # Whether whitespace here would be the gap after a marker.
        self._spoken = False
        self.thinking = shape.opened
        self.called = False

    def push(self, text: str, finish_reason: str | None = None) -> list[Part]:
        if self._plain:
            return [Content(text)] if text else []
        cursor = self._cursor
        cursor.text += text
        cursor.ended, cursor.cut = finish_reason is not None, finish_reason == "length"
        next(self._reader, None)
        parts, self._parts = self._parts, []
        return parts

    def _read(self) -> Reading[None]:
        if self._shape.reasoning:
            yield from self._reasoning(self._shape.reasoning)
        if self._shape.calls:
            yield from self._answer_with_calls(self._shape.calls)
        else:
            yield from self._text_before("", self._say)

    def _reasoning(self, markers: ReasoningFormat) -> Reading[None]:
        cursor = self._cursor
        yield from cursor.run(SPACE)
        if not (yield from cursor.accept(markers.opening)) and not self._shape.opened:
            cursor.at = 0
            return
        self.thinking = self._trimming = True
        yield from cursor.run(SPACE)
        yield from self._text_before(markers.closing, self._think)
        yield from cursor.run(SPACE)
        yield from cursor.accept(markers.closing)
        self.thinking = False

    def _answer_with_calls(self, form: CallFormat) -> Reading[None]:
        cursor = self._cursor
        at_edge = True  # At the start, or after a call.
        while True:
            if at_edge and form.bare and (yield from self._calls(form, marked=False)):
                continue
            yield from self._text_before(form.opening, self._say)
            if at_edge := (yield from self._calls(form, marked=True)):
                continue
            gap = yield from cursor.run(SPACE)
            if not (yield from cursor.peek()):
                self._say("" if self.called else gap)
                return
            yield from cursor.accept(form.opening)  # No call follows it, so it is text.
            self._say(gap + form.opening)

    def _calls(self, form: CallFormat, *, marked: bool) -> Reading[bool]:
        """Give out the calls that are next; or read nothing, and return False."""
        cursor = self._cursor
        start = cursor.at
        try:
            if marked:
                yield from cursor.expect(form.opening)
            calls = yield from form.read(cursor, self._shape.tools)
        except MalformedError:
            cursor.at = start
            return False
        if self._shape.one_call:
            calls = [] if self.called else calls[:1]
        self._parts += calls
        self.called, self._trimming = True, not self._spoken
        return True

    def _text_before(self, marker: str, emit: Callable[[str], None]) -> Reading[None]:
        """Pass text on, up to the whitespace before the marker or before the reply's end."""
        cursor = self._cursor
        while True:
            cursor.forget()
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

    def _think(self, text: str) -> None:
        if text:
            self._parts.append(Reasoning(text))

    def _say(self, text: str) -> None:
        if text := text.lstrip(_BLANKS) if self._trimming else text:
            self._parts.append(Content(text))
            self._trimming, self._spoken = False, True


def _overlap(text: str, marker: str) -> int:
    """How many of the text's last characters may be the marker's first."""
    at = text.find(marker[:1], max(0, len(text) - len(marker) + 1))
    while 0 <= at < len(text) and not marker.startswith(text[at:]):
        at = text.find(marker[0], at + 1)
    return 0 if at < 0 else len(text) - at
