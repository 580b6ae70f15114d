"""Incremental parsing of a text that is still being generated.

Each reading method is a generator that yields when it needs more text. None looks at how much has
arrived, except to wait, so how the text is cut into deltas cannot change a result.
"""

import json
import re
from collections.abc import Callable, Generator
from functools import cache
from typing import Any, TypeAlias, TypeVar

T = TypeVar("T")
Reading: TypeAlias = Generator[None, None, T]
Emit: TypeAlias = Callable[[str], None]  # Takes a text piece by piece. A piece may be empty.

MAX_DEPTH = 64

SPACE = re.compile(r"[ \t\r\n]*")


class MalformedError(Exception):
    """The text is not what the reader expects. It never leaves the parser."""


class TruncatedError(Exception):
    """A token limit ended the text inside a tool call. It never leaves the parser."""


class Cursor:
    def __init__(self) -> None:
        # Text that has been read moves to `_past`, so that a new delta does not copy all of it.
        self._past: list[str] = []
        self._past_length = 0
        self._text = ""
        self._at = 0  # In `_text`.
        self.ended = False
        self.truncated = False  # Whether a token limit ended the text, and not the model.
        self.in_call = False  # If so, to need text past a token limit raises TruncatedError.
        self.spelt_ends: set[int] = set()  # Of markers that were written with ordinary tokens.

    def feed(self, text: str) -> None:
        if self._at:
            self._past.append(self._text[: self._at])
            self._past_length += self._at
        self._text, self._at = self._text[self._at :] + text, 0

    @property
    def position(self) -> int:
        """How many characters have been read."""
        return self._past_length + self._at

    @property
    def after_spelt_marker(self) -> bool:
        return self.position in self.spelt_ends

    def rewind(self, position: int) -> None:
        pieces = [self._text]
        while position < self._past_length:
            pieces.append(self._past.pop())
            self._past_length -= len(pieces[-1])
        self._text, self._at = "".join(pieces[::-1]), position - self._past_length

    def since(self, position: int) -> str:
        """The text that has been read after that position."""
        length = self.position - position
        self.rewind(position)
        self._at += length
        return self._text[self._at - length : self._at]

    def rest(self) -> str:
        """Read all that has arrived."""
        text, self._at = self._text[self._at :], len(self._text)
        return text

    def wait(self) -> Reading[bool]:
        """Wait for another delta, or return False if none will come."""
        if not self.ended:
            yield
            return True
        if self.truncated and self.in_call:
            raise TruncatedError
        return False

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end."""
        while self._at == len(self._text) and (yield from self.wait()):
            pass
        return self._text[self._at : self._at + 1]

    def accept(self, *words: str) -> Reading[str | None]:
        """Read whichever word comes next. None of them may begin another."""
        while True:
            undecided = False
            for word in words:
                if (ahead := self._text[self._at : self._at + len(word)]) == word:
                    self._at += len(word)
                    return word
                undecided = undecided or word.startswith(ahead)
            if not (undecided and (yield from self.wait())):
                return None

    def expect(self, *words: str) -> Reading[str]:
        """Read one of the words, after any whitespace."""
        yield from self.run(SPACE)
        if (word := (yield from self.accept(*words))) is None:
            raise MalformedError
        return word

    def close(self, marker: str, *others: str) -> Reading[str]:
        """As `expect`, but a model may stop in place of writing `marker`."""
        yield from self.run(SPACE)
        if not (yield from self.peek()):
            return marker
        return (yield from self.expect(marker, *others))

    def matches(self, reading: Reading[object]) -> Reading[bool]:
        """Look ahead: whether the reading would succeed from here. Nothing is read."""
        start = self.position
        try:
            yield from reading
        except MalformedError:
            self.rewind(start)
            return False
        self.rewind(start)
        return True

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """Read the longest run of characters that match a pattern of the form `[...]*`."""
        pieces: list[str] = []
        yield from self.stream_run(characters, pieces.append)
        return "".join(pieces)

    def stream_run(self, characters: re.Pattern[str], emit: Emit) -> Reading[None]:
        """As `run`, but pass the text on as it arrives."""
        while found := characters.match(self._text, self._at):
            self._at = found.end()
            emit(found[0])
            if self._at < len(self._text) or not (yield from self.wait()):
                return

    def until(self, marker: str) -> Reading[str]:
        """Read through the marker, and give the text before it."""
        pieces: list[str] = []
        if not (yield from self.stream_until((marker,), pieces.append)):
            raise MalformedError
        return "".join(pieces)

    def stream_until(self, markers: tuple[str, ...], emit: Emit) -> Reading[str | None]:
        """Pass text on as it arrives, then read the first of the markers to come and return it.

        If none comes, return None. The start of one at the text's very end is left unread.
        """
        pattern = _any_of(markers)
        while True:
            text, start = self._text, self._at
            if found := pattern.search(text, start):
                self._at = found.end()
                emit(text[start : found.start()])
                return found[0]
            self._at = min([_partial_marker_at(text, start, marker) for marker in markers])
            emit(text[start : self._at])
            if not (yield from self.wait()):
                return None


@cache
def _any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)))


def _partial_marker_at(text: str, start: int, marker: str) -> int:
    """Where the text's last characters may be the marker's first; or else the text's length."""
    at = text.find(marker[0], max(start, len(text) - len(marker) + 1))
    while at >= 0 and not marker.startswith(text[at:]):
        at = text.find(marker[0], at + 1)
    return len(text) if at < 0 else at


def parse_json(text: str) -> Any:
    """A value that can be written as strict JSON again. Models leave newlines bare in strings."""
    try:
        value = json.loads(text, strict=False)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError):
        raise MalformedError from None
    return value
