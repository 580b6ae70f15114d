"""The tokens that have been decided for a guided reply, their text, and what was captured in it."""

import math
from bisect import bisect_right
from dataclasses import dataclass
from operator import attrgetter

from skipstone.backends.protocol import TokenMask
from skipstone.text.tokenizer import Tokenizer
from skipstone.types import Capture, Origin, TokenLogprob

_APPEND = "__LIST_APPEND:"
# A grammar may report a capture before the tokens of its last few forced bytes are decided. One
# that is still missing this many bytes later is of a stop, and was never part of the text.
_PATIENCE_BYTES = 64
_end = attrgetter("end")


@dataclass(slots=True)
class DecidedToken:
    token: int
    origin: Origin
    start: int  # In the transcript's text, as is the next.
    end: int
    move: int | None  # The number of the move that it began; None if a move forced it.
    logprob: TokenLogprob | None = None
    mask: TokenMask | None = None  # What it was drawn under, kept for a trace.
    latency_ms: float = 0.0
    paid: bool = False  # Whether a pass is charged to it.


@dataclass(slots=True)
class _Found:
    name: str
    data: bytes
    move: int
    entries: int  # How many there were once the move's own token was added.
    earliest: int  # A capture is reported by the move in which it ends, or by the next.


class DecidedTokens:
    """The reader has `entries[:shown]`. Those are final; the others may yet be dropped."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._bytes_of = tokenizer.token_bytes
        self.entries: list[DecidedToken] = []
        self.text = bytearray()
        self.shown = 0
        self.moves: list[int] = []  # Every token that the course was given, dropped ones included.
        self._found: list[_Found] = []
        self._reported = 0

    def add(self, token: int, origin: Origin, *, chosen: bool = False) -> DecidedToken:
        start = len(self.text)
        self.text += self._bytes_of(token)
        entry = DecidedToken(
            token, origin, start, len(self.text), len(self.moves) if chosen else None
        )
        self.entries.append(entry)
        if chosen:
            self.moves.append(token)
        return entry

    def cut(self, count: int) -> list[DecidedToken]:
        """Keep `count` entries, and give the others."""
        if count < self.shown:
            raise ValueError("the grammar took back text that had been sent")
        dropped = self.entries[count:]
        del self.entries[count:]
        del self.text[self.entries[-1].end if self.entries else 0 :]
        return dropped

    def undo_moves(self, first: int) -> None:
        del self.moves[first:]
        self._found = [found for found in self._found if found.move <= first]

    def capture(self, name: str, data: bytes, entries: int, move_start: int) -> None:
        earliest = max(0, min(move_start, len(self.text)) - len(data))
        self._found.append(_Found(name, data, len(self.moves), entries, earliest))

    def captures(self) -> list[Capture]:
        """All so far, whether or not the reader has their text."""
        return [self._describe(found, self._place(found)) for found in self._found]

    def new_captures(self, *, complete: bool = False) -> tuple[Capture, ...]:
        """Those not yet reported whose tokens the reader has; or all, if the text is `complete`."""
        ready = []
        seen = self.entries[self.shown - 1].end if self.shown else 0
        for found in self._found[self._reported :]:
            at = self._place(found)
            end = (found.earliest + len(found.data) + _PATIENCE_BYTES) if at is None else at
            settled = self.shown >= min(found.entries, len(self.entries))
            if not (complete or (settled and end + len(found.data) <= seen)):
                break
            ready.append(self._describe(found, at))
        self._reported += len(ready)
        return tuple(ready)

    def _place(self, found: _Found) -> int | None:
        at = self.text.find(found.data, found.earliest)
        return None if at < 0 else at

    def _describe(self, found: _Found, at: int | None) -> Capture:
        logprob = None
        if at is not None:
            first = bisect_right(self.entries, at, key=_end)
            last = bisect_right(self.entries, at + len(found.data) - 1, key=_end)
            scores = [entry.logprob for entry in self.entries[first : last + 1] if found.data]
            if scores and all(scores):
                logprob = math.fsum(score.logprob for score in scores if score)
        name = found.name.removeprefix(_APPEND)
        return Capture(name=name, data=found.data, logprob=logprob, append=name != found.name)
