"""llguidance's matcher and interpreter, as the engine's `Parser`. Both raise ValueError."""

import copy
import json
from collections.abc import Callable
from typing import Self

import numpy as np
from llguidance import LLInterpreter, LLMatcher

from skipstone.backends.protocol import TokenMask
from skipstone.engine.grammar import ParserUpdate
from skipstone.engine.masks import is_allowed
from skipstone.errors import RequestError
from skipstone.grammar.lengths import MAX_FORCED, too_long
from skipstone.grammar.schema import constraint_error

_NORMAL_STOP_REASONS = ("NoExtension", "EndOfSentence")


def first_line(message: str) -> str:
    """llguidance follows an error with the parser's whole state."""
    return message.partition("\n<")[0].strip()[:600]


def _parser_error(reason: str) -> RequestError:
    if "ff_tokens" in reason:
        return constraint_error(
            "The constraint forces text without end. Look for a part that must contain itself."
        )
    return constraint_error(
        f"The constraint could not be followed any further ({first_line(reason)}). It is too "
        "complex, or demands text that this model cannot spell. Simplify it."
    )


class MatcherParser:
    """For most grammars. It compiles and masks without the GIL, and masks only when asked."""

    unsettled_bytes = 0
    temperature: float | None = None

    def __init__(self, inner: LLMatcher, on_error: Callable[[], None]) -> None:
        self._inner = inner
        self._on_error = on_error
        self.done = False

    def open(self) -> ParserUpdate:
        inner = self._inner
        if not inner.is_stopped() and len(inner.compute_ff_bytes()) > MAX_FORCED:
            raise too_long()
        forced = [] if inner.is_stopped() else inner.compute_ff_tokens()
        if forced or not inner.is_stopped():  # Reading no token still notices the end.
            inner.consume_tokens(forced)
        self._check()
        self.done = inner.is_stopped()
        return ParserUpdate(forced=forced)

    def held_back_text(self) -> bytes:
        return b"" if self.done else self._inner.compute_ff_bytes()

    def allows(self, token: int) -> bool:
        return self._inner.validate_tokens([token]) == 1

    def advance(self, token: int) -> ParserUpdate:
        self._inner.consume_token(token)
        return self.open()

    def mask(self) -> TokenMask:
        words = np.frombuffer(self._inner.compute_bitmask(), "<u4")
        self._check()
        return words

    def copy(self) -> Self:
        other = copy.copy(self)
        other._inner = self._inner.deep_copy()
        return other

    def _check(self) -> None:
        if self._inner.is_error():
            self._on_error()
            raise _parser_error(self._inner.get_error())


class InterpreterParser:
    """For grammars that stop, capture, count tokens or set a temperature.

    llguidance reports those only with the next mask, so that is computed after every token.
    """

    def __init__(self, inner: LLInterpreter, token_bytes: Callable[[int], bytes]) -> None:
        self._inner = inner
        self._token_bytes = token_bytes
        self._sizes: tuple[int, ...] = ()  # The byte length of each token so far.
        self._mask: TokenMask = np.zeros(0, "<u4")
        self._captures: list[tuple[str, bytes]] = []
        self.done = False
        self.unsettled_bytes = 0
        self.temperature: float | None = None
        inner.start_without_prompt()
        self._compute_mask()

    def open(self) -> ParserUpdate:
        # At the start, it forces a token only by allowing no other.
        words = np.flatnonzero(self._mask)
        word = int(self._mask[words[0]]) if len(words) == 1 else 0
        token = int(words[0]) * 32 + word.bit_length() - 1 if word.bit_count() == 1 else None
        if self.done or token is None or self._inner.is_accepting():
            captures, self._captures = self._captures, []
            return ParserUpdate(captures=captures)
        update = self.advance(token)
        return update._replace(backtrack=0, forced=[token, *update.forced][update.backtrack :])

    def held_back_text(self) -> bytes:
        return b""  # llguidance's interpreter does not report it.

    def allows(self, token: int) -> bool:
        return not self.done and is_allowed(self._mask, token)

    def advance(self, token: int) -> ParserUpdate:
        try:
            backtrack, added = self._inner.commit_token(token)
        except ValueError as error:
            raise _parser_error(str(error)) from None
        kept = not backtrack and added[:1] == [token]
        sizes = self._sizes[: len(self._sizes) - backtrack]
        self.unsettled_bytes -= sum(self._sizes[len(sizes) :])
        new = tuple(len(self._token_bytes(each)) for each in added)
        if sum(new) > MAX_FORCED:
            raise too_long()
        self._sizes, self.unsettled_bytes = sizes + new, self.unsettled_bytes + sum(new)
        self._compute_mask()
        captures, self._captures = self._captures, []
        return (
            ParserUpdate(0, added[1:], captures)
            if kept
            else ParserUpdate(backtrack + 1, added, captures)
        )

    def mask(self) -> TokenMask:
        return self._mask

    def copy(self) -> Self:
        other = copy.copy(self)
        other._inner, other._captures = self._inner.deep_copy(), self._captures.copy()
        return other

    def _compute_mask(self) -> None:
        try:
            mask, report = self._inner.compute_mask()
        except ValueError as error:
            raise _parser_error(str(error)) from None
        status = json.loads(report)
        self.done, self.temperature = status["stop"], status["temperature"] or None
        if self.done and self._inner.stop_reason() not in _NORMAL_STOP_REASONS:
            raise _parser_error(self._inner.stop_reason())
        if mask is not None:
            packed = np.packbits(np.frombuffer(mask, np.uint8), bitorder="little").tobytes()
            self._mask = np.frombuffer(packed + bytes(-len(packed) % 4), "<u4")
        for item in status["progress"]:
            if item["object"] == "capture":
                self._captures.append((item["name"], bytes.fromhex(item["hex"])))
            elif item["object"] == "text":  # It reports only text that no stop can hide.
                self.unsettled_bytes -= len(item["hex"]) // 2
