"""Incremental parsing of a text that is still being generated.

Each reading method is a generator that yields when it needs more text. None looks at how much has
arrived, except to wait, so how the text is cut into deltas cannot change a result.
"""

import json
import re
from collections.abc import Generator
from typing import Any, TypeAlias, TypeVar

T = TypeVar("T")
Reading: TypeAlias = Generator[None, None, T]

MAX_DEPTH = 64

SPACE = re.compile(r"[ \t\r\n]*")
_IN_STRING = re.compile(r'[^"\\]*')
_BETWEEN_STRINGS = re.compile(r"[\s\w,:.+-]*")


class MalformedError(Exception):
    """The text is not what the reader expects. It never leaves the parser."""


class Cursor:
    def __init__(self) -> None:
        self.text = ""
        self.at = 0
        self.ended = False
        self.truncated = False  # Whether a token limit ended the text, and not the model.

    def discard_read(self) -> None:
        self.text, self.at = self.text[self.at :], 0

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end."""
        while self.at == len(self.text) and not self.ended:
            yield
        return self.text[self.at : self.at + 1]

    def accept(self, *words: str) -> Reading[str | None]:
        """Read whichever word comes next. None of them may begin another."""
        while True:
            for word in words:
                if self.text.startswith(word, self.at):
                    self.at += len(word)
                    return word
            rest = self.text[self.at :]
            if self.ended or not any(word.startswith(rest) for word in words):
                return None
            yield

    def expect(self, *words: str) -> Reading[str]:
        """Read one of the words, after any whitespace."""
        yield from self.run(SPACE)
        if (word := (yield from self.accept(*words))) is None:
            raise MalformedError
        return word

    def close(self, marker: str, *others: str) -> Reading[str]:
        """As `expect`, but a model may stop in place of writing `marker`."""
        yield from self.run(SPACE)
        if not (yield from self.peek()) and not self.truncated:
            return marker
        return (yield from self.expect(marker, *others))

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """Read the longest run of characters that match a pattern of the form `[...]*`."""
        start = self.at
        while found := characters.match(self.text, self.at):
            self.at = found.end()
            if self.at < len(self.text) or self.ended:
                break
            yield
        return self.text[start : self.at]

    def until(self, marker: str) -> Reading[str]:
        """Read through the marker, and give the text before it."""
        start = searched = self.at
        while (found := self.text.find(marker, searched)) < 0:
            if self.ended:
                raise MalformedError
            searched = max(start, len(self.text) - len(marker))
            yield
        self.at = found + len(marker)
        return self.text[start:found]

    def json(self) -> Reading[Any]:
        """Read a JSON object or array. This only finds its end; the library does the rest."""
        yield from self.expect("{", "[")
        start, depth = self.at - 1, 1
        while depth:
            yield from self.run(_BETWEEN_STRINGS)
            mark = yield from self.expect('"', "{", "[", "}", "]")
            if mark == '"':
                yield from self._rest_of_string()
            elif (depth := depth + (1 if mark in "{[" else -1)) > MAX_DEPTH:
                raise MalformedError
        return parse_json(self.text[start : self.at])

    def _rest_of_string(self) -> Reading[None]:
        while True:
            yield from self.run(_IN_STRING)
            if (yield from self.expect('"', "\\")) == '"':
                return
            escaped = yield from self.peek()
            self.at += len(escaped)


def parse_json(text: str) -> Any:
    """A value that can be written as strict JSON again. Models leave newlines bare in strings."""
    try:
        value = json.loads(text, strict=False)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError):
        raise MalformedError from None
    return value
