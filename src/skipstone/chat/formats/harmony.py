"""Harmony, gpt-oss's format, in which a reply is a run of messages.

A message is `<|start|>assistant`, a header, `<|message|>`, a body and `<|end|>`. The prompt has the
first `<|start|>assistant`. The header names a channel: `analysis` for reasoning, `final` for the
answer, and `commentary` for a call, or for a word to the user before one. A call's header also
names a recipient, before or after its channel. The model stops with `<|call|>` or `<|return|>`.

The model often garbles a header, so one is searched for these parts and is never refused.
"""

import re
from functools import partial
from typing import Literal, NamedTuple, TypeAlias

from skipstone.chat.cursor import SPACE, Cursor, Emit, MalformedError, Reading
from skipstone.chat.formats.base import CallFormat, CallSink, Schemas
from skipstone.chat.formats.json_calls import copy_object

START, CHANNEL, CONSTRAIN = "<|start|>", "<|channel|>", "<|constrain|>"
MESSAGE, END = "<|message|>", "<|end|>"
MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, END)
NEXT_MESSAGE = f"{START}assistant"
ANALYSIS, PREAMBLE, FINAL = (
    f"{CHANNEL}{name}{MESSAGE}" for name in ("analysis", "commentary", "final")
)
NAMESPACE = "functions."  # Of the tools that a request offers.

Channel: TypeAlias = Literal["analysis", "commentary", "final"]
_CHANNELS: tuple[Channel, ...] = ("analysis", "commentary", "final")

_MAX_HEADER_CHARS = 256  # Beside a tool's name. Longer text is a body that lacks its header.
_RECIPIENT = re.compile(r"(?:\bto=\s*|(?<![\w.])(?=functions\.))(?!assistant\b)([^\s<][^<]*)")
_AFTER_NAME = re.compile(r"(?:[^\w]|json|code|analysis|commentary)*")
_OTHER_ROLE = re.compile(r"system|developer|user|functions\.")
_HEADER_PARTS = re.compile(
    r"(?:\s*(?:<\|start\|>(?:assistant)?|<\|channel\|>\s*(analysis|commentary|final)?"
    r"|<\|constrain\|>\w*|to=[^\s<]*)\s?)*"
)


class Header(NamedTuple):
    channel: Channel  # "analysis" also stands for any other message that is not for the user.
    tool: str | None = None  # The function that it calls.


class Harmony(CallFormat):
    opening = CHANNEL
    separator = None
    markers = (START, CONSTRAIN, MESSAGE, END)
    ends = ("<|call|>", "<|return|>")
    signature = r"to=functions\.probe\b"

    def read(self, cursor: Cursor, tools: Schemas, sink: CallSink) -> Reading[None]:
        """Read a call's whole message, since its recipient may come before `opening`."""
        name = (yield from read_header(cursor, tools)).tool
        if name is None:
            raise MalformedError
        yield from copy_object(cursor, partial(sink.start, name), sink.write)
        sink.finish()

    def begin(self, name: str) -> str:
        return f"{CHANNEL}commentary to={NAMESPACE}{name} {CONSTRAIN}json{MESSAGE}"


def read_header(cursor: Cursor, tools: Schemas) -> Reading[Header]:
    """Read up to the start of a message's body."""
    start, text = cursor.position, ""
    limit = _MAX_HEADER_CHARS + max(map(len, tools), default=0)
    while len(text) < limit:
        if marker := (yield from cursor.accept(MESSAGE, END)):
            if marker == MESSAGE:
                return _parse_header(text, tools)
            return _without_message_marker(cursor, start, text, "analysis")
        character = yield from cursor.peek()
        if character == "{" and NAMESPACE in text and (header := _parse_header(text, tools)).tool:
            return header
        if not character:
            opens = text.lstrip()
            if cursor.truncated and ("<|".startswith(opens[:2]) or "to=".startswith(opens[:3])):
                return Header("final")  # A token limit has cut the header, so there is no body.
            return _without_message_marker(cursor, start, text, "final")
        yield from cursor.accept(character)
        text += character
    return _without_message_marker(cursor, start, text, "analysis" if CHANNEL in text else "final")


def read_body(cursor: Cursor, channel: Channel, emit: Emit) -> Reading[None]:
    """Pass a message's text on, up to the next header.

    A marker is part of the text unless what follows it fits. The answer is meant to be the last
    message, so only a proper ending leaves it. The model may leave any other without its `<|end|>`.
    """
    markers = (END,) if channel == "final" else (END, START, CHANNEL)
    while marker := (yield from cursor.stream_until(markers, emit)):
        if not cursor.after_spelt_marker and (yield from _ends_body(cursor, channel, marker)):
            if marker != END:  # It is part of the next header.
                cursor.rewind(cursor.position - len(marker))
            return
        emit(marker)
    partial_marker = cursor.rest()
    if len(partial_marker) == 1 or not cursor.truncated:
        emit(partial_marker)


def skip_gap(cursor: Cursor) -> Reading[bool]:
    """Read the whitespace between two messages, and return whether another comes."""
    yield from cursor.run(SPACE)
    return bool((yield from cursor.peek()))


def _ends_body(cursor: Cursor, channel: Channel, marker: str) -> Reading[bool]:
    if marker != END:
        return (yield from cursor.matches(cursor.close("assistant", *_CHANNELS)))
    return channel != "final" or (yield from cursor.matches(cursor.close(START)))


def _parse_header(text: str, tools: Schemas) -> Header:
    _, started, text = text.rpartition(START)
    if started and _OTHER_ROLE.match(text):  # The model is making up a result, or a user's turn.
        return Header("analysis")
    recipients = _RECIPIENT.findall(text)
    if name := next(filter(None, (_tool_name(each, tools) for each in recipients)), None):
        return Header("commentary", name)
    # Of two channels, the second is the model's correction.
    channel = max(_CHANNELS, key=text.rfind) if any(c in text for c in _CHANNELS) else "final"
    # Any other recipient is a tool from the model's training, such as `python`, which nobody runs.
    return Header("analysis" if recipients and "final" not in text else channel)


def _tool_name(recipient: str, tools: Schemas) -> str | None:
    """The model may leave the namespace out, or join the header's next word to the name."""
    spelt = recipient.removeprefix(NAMESPACE)
    offered = [n for n in tools if spelt.startswith(n) and _AFTER_NAME.fullmatch(spelt, len(n))]
    if offered:
        return max(offered, key=len)
    return next(iter(spelt.split()), None) if recipient.startswith(NAMESPACE) else None


def _without_message_marker(cursor: Cursor, start: int, text: str, default: Channel) -> Header:
    """Take all of `text` that does not look like a header for the body, and go back to there."""
    parts = _HEADER_PARTS.match(text)
    assert parts is not None
    cursor.rewind(start + parts.end())
    if "to=" in parts[0] or parts[1] == "analysis":
        return Header("analysis")
    return Header("final" if parts[1] == "final" else default)
