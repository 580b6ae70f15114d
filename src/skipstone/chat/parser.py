"""Splits a reply into reasoning, content and tool calls, as it arrives."""

from collections.abc import Iterable
from types import MappingProxyType
from typing import NamedTuple

from skipstone.chat.cursor import SPACE, Cursor, Emit, MalformedError, Reading, TruncatedError
from skipstone.chat.formats import ANALYSIS, THOUGHT, ReasoningFormat, harmony
from skipstone.chat.formats.base import CallFormat, Schemas
from skipstone.chat.formats.gemma_calls import Gemma4
from skipstone.chat.reply_parts import CallParts, Content, Part, Reasoning
from skipstone.chat.tools import NO_TOOLS, ToolSet

_BLANKS = " \t\r\n"
# Gemma 4 may open its thought channel again within an answer, or write either marker by itself.
_THOUGHT_MARKERS = (THOUGHT.opening.removesuffix("thought"), THOUGHT.closing)


class ReplyFormat(NamedTuple):
    """How the replies to one prompt mark their reasoning and their tool calls."""

    reasoning: ReasoningFormat | None = None
    starts_in_reasoning: bool = False  # Whether the prompt has opened the reasoning.
    call_format: CallFormat | None = None
    schemas: Schemas = MappingProxyType({})
    tool_set: ToolSet = NO_TOOLS  # For a constraint to enforce. The parser reads whatever comes.
    one_call: bool = False  # Whether calls after the first are dropped.
    # The rest is for gpt-oss, whose reply is a run of messages.
    in_messages: bool = False  # Needed only if neither format above is harmony's.
    starts_in_answer: bool = False  # Whether the prompt has opened the final message.
    has_budget: bool = False  # If so, the engine allows one message of reasoning, at the start.

    @property
    def is_harmony(self) -> bool:
        calls = isinstance(self.call_format, harmony.Harmony)
        return self.in_messages or calls or self.reasoning == ANALYSIS

    @property
    def quotable_markers(self) -> tuple[str, ...]:
        """Those that the parser takes for text, if it is told that the model spelt them out."""
        if self.is_harmony:
            return harmony.MARKERS
        return (*_THOUGHT_MARKERS, Gemma4.opening) if self.reasoning == THOUGHT else ()


class ReplyParser:
    """Reads one reply. No part is ever retracted.

    Markers and the whitespace beside them are dropped. A call that a token limit cuts is never
    content. A malformed call is content, markers included, after its `Interruption` if it had
    started.
    """

    def __init__(self, reply_format: ReplyFormat) -> None:
        self._format = reply_format
        self._cursor = Cursor()
        self._parts: list[Part] = []
        self._calls = CallParts(self._parts, self._cursor, one_call=reply_format.one_call)
        self._reader = self._read()
        self._plain = not (
            reply_format.reasoning or reply_format.call_format or reply_format.is_harmony
        )
        self._trimming = False  # Whether whitespace here would be the gap after a marker.
        self._has_content = self._has_reasoning = False
        self.in_reasoning = reply_format.starts_in_reasoning

    def push(
        self, text: str, finish_reason: str | None = None, spelt_ends: Iterable[int] = ()
    ) -> list[Part]:
        """`spelt_ends` are from `SpeltMarkers`."""
        if self._plain:
            return [Content(text)] if text else []
        cursor = self._cursor
        cursor.feed(text)
        cursor.spelt_ends.update(spelt_ends)
        cursor.ended, cursor.truncated = finish_reason is not None, finish_reason == "length"
        next(self._reader, None)
        self._calls.flush()
        parts = self._parts.copy()
        self._parts.clear()
        return parts

    def _read(self) -> Reading[None]:
        reasoning, call_format = self._format.reasoning, self._format.call_format
        if reasoning and reasoning != ANALYSIS:
            yield from self._opening_reasoning(reasoning)
        if self._format.is_harmony:
            yield from self._messages()
        elif call_format or reasoning == THOUGHT:
            yield from self._answer(call_format)
        else:
            while True:
                self._add_content(self._cursor.rest())
                yield

    def _opening_reasoning(self, markers: ReasoningFormat) -> Reading[None]:
        cursor = self._cursor
        yield from cursor.run(SPACE)
        if not (yield from cursor.accept(markers.opening)) and not self._format.starts_in_reasoning:
            cursor.rewind(0)
            return
        yield from self._reasoning(markers.closing)

    def _reasoning(self, closing: str) -> Reading[None]:
        cursor, call_format = self._cursor, self._format.call_format
        self.in_reasoning, self._trimming = True, not self._has_content
        yield from cursor.run(SPACE)
        calls = (call_format.opening,) if call_format and call_format.ends_reasoning else ()
        emit = _new_paragraph(self._add_reasoning, self._has_reasoning)
        gap, found = yield from self._text_before((closing, *calls), emit)
        while found in calls and cursor.after_spelt_marker:
            emit(gap + found)
            gap, found = yield from self._text_before((closing, *calls), emit)
        if not found and (rest := cursor.rest()):
            emit(gap + rest)
        elif found in calls:
            cursor.rewind(cursor.position - len(found))
        self.in_reasoning = False

    def _answer(self, call_format: CallFormat | None) -> Reading[None]:
        cursor = self._cursor
        markers = (call_format.opening,) if call_format else ()
        thought_markers = _THOUGHT_MARKERS if self._format.reasoning == THOUGHT else ()
        at_edge = True  # At the start, or after a call.
        while True:
            while at_edge and call_format and call_format.bare:
                at_edge = yield from self._read_calls(call_format, marker="")
            gap, found = yield from self._text_before(markers + thought_markers, self._add_content)
            if not found:
                self._end(gap, cursor.rest())
                return
            if call_format and found == call_format.opening:
                at_edge = yield from self._read_calls(call_format, marker=gap + found)
            elif cursor.after_spelt_marker:
                self._add_content(gap + found)
            else:
                self._add_content(gap if self._has_content else "")
                if found != THOUGHT.closing and (yield from cursor.accept("thought")):
                    yield from self._reasoning(THOUGHT.closing)

    def _messages(self) -> Reading[None]:
        """Read a reply in harmony."""
        cursor, reply_format = self._cursor, self._format
        if reply_format.starts_in_answer:
            yield from self._message_body("final")
        elif reply_format.starts_in_reasoning and reply_format.reasoning == ANALYSIS:
            yield from self._message_body("analysis")
        while (yield from harmony.skip_gap(cursor)):
            start = cursor.position
            channel, tool = yield from harmony.read_header(cursor, reply_format.schemas)
            if tool and isinstance(reply_format.call_format, harmony.Harmony):
                cursor.rewind(start)
                if (yield from self._read_calls(reply_format.call_format, marker="")):
                    continue
                if cursor.position == start:  # Its body is not JSON, and is content.
                    yield from harmony.read_header(cursor, reply_format.schemas)
            elif tool:  # With no tools on offer, a call is only a thought.
                channel = "analysis"
            yield from self._message_body(channel)

    def _message_body(self, channel: harmony.Channel) -> Reading[None]:
        self.in_reasoning = channel == "analysis" and self._format.reasoning is not None
        if self.in_reasoning:
            emit = _new_paragraph(self._add_reasoning, self._has_reasoning)
        else:
            emit = _new_paragraph(self._add_content, self._has_content)
        yield from harmony.read_body(self._cursor, channel, emit)
        self.in_reasoning = False

    def _read_calls(self, call_format: CallFormat, marker: str) -> Reading[bool]:
        """Read the calls that follow `marker`, just read. Return whether more may come at once."""
        cursor, calls = self._cursor, self._calls
        start = cursor.position
        cursor.in_call = True
        try:
            yield from call_format.read(cursor, self._format.schemas, calls)
            return True
        except TruncatedError:
            if marker or self._expects_call():
                calls.interrupt()
                cursor.rest()
            else:
                cursor.rewind(start)  # With no marker and no name, it may as well be text.
            return False
        except MalformedError:
            self._give_as_content(call_format, marker, start)
            return False
        finally:
            cursor.in_call = False
            if calls.end > start:
                self._trimming = not self._has_content

    def _give_as_content(self, call_format: CallFormat, marker: str, start: int) -> None:
        """Recover from text that is not the call that it seemed. Whole calls in it stand."""
        cursor, calls = self._cursor, self._calls
        if calls.end > start:
            marker, start = "", calls.end
        elif call_format.opening_starts_turn:
            marker = marker.removesuffix(call_format.opening)
        if calls.interrupt():
            # Do not read it again: a call that one of its values quotes must not be made.
            self._add_content(marker + cursor.since(start))
        else:
            self._add_content(marker)
            cursor.rewind(start)

    def _end(self, gap: str, partial_marker: str) -> None:
        """Pass on what was held back at the reply's end, in case a call would follow."""
        # One character, such as "<" or "[", is more likely to be text than a marker.
        if self._cursor.truncated and len(partial_marker) > (0 if self._expects_call() else 1):
            return
        if partial_marker or not self._calls.end:  # After whole calls, a final gap is dropped.
            self._add_content(gap + partial_marker)

    def _expects_call(self) -> bool:
        return self._calls.count > 0 or self._format.tool_set.required

    def _text_before(self, markers: tuple[str, ...], emit: Emit) -> Reading[tuple[str, str]]:
        """Pass text on, and read a marker. Give the whitespace before it, and the marker or ""."""
        blanks: list[str] = []

        def hold_blanks(text: str) -> None:
            if words := text.rstrip(_BLANKS):
                emit("".join(blanks) + words)
                blanks.clear()
            blanks.append(text[len(words) :])

        found = yield from self._cursor.stream_until(markers, hold_blanks)
        return "".join(blanks), found or ""

    def _add_reasoning(self, text: str) -> None:
        if text:
            self._parts.append(Reasoning(text))
            self._has_reasoning = True

    def _add_content(self, text: str) -> None:
        if text := text.lstrip(_BLANKS) if self._trimming else text:
            self._parts.append(Content(text))
            self._trimming, self._has_content = False, True


def _new_paragraph(emit: Emit, follows_text: bool) -> Emit:
    """Passes text on, after a blank line if it follows other text."""
    gaps = ["\n\n"] if follows_text else []
    return lambda text: emit(gaps.pop() + text if gaps and text else text)
