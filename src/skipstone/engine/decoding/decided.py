"""The tokens decided so far for a guided choice, their text, and the grammar's captures in it."""

import math
from bisect import bisect_right
from dataclasses import dataclass
from operator import attrgetter

from skipstone.backends.protocol import TokenMask
from skipstone.text.tokenizer import Tokenizer
from skipstone.types import Capture, Origin, TokenLogprob

_APPEND = "__LIST_APPEND:"
# A grammar may report a capture before the tokens of its last few forced bytes are decided. One
# that is still missing this many bytes later captured a stop string, which is not in the text.
_MAX_CAPTURE_LAG_BYTES = 64
_end = attrgetter("end")


@dataclass(slots=True)
class DecidedToken:
    token: int
    origin: Origin
    start: int = 0  # Byte offsets in the text.
    end: int = 0
    input_index: int | None = None  # In `parser_inputs`; None for a forced token.
    logprob: TokenLogprob | None = None
    mask: TokenMask | None = None  # What it was sampled under, kept for the trace.
    latency_ms: float = 0.0
    billed: bool = False  # Whether `Usage.forward_passes` counts it.

    @property
    def sampled(self) -> bool:
        return self.origin in ("generated", "drafted")


@dataclass(slots=True)
class _RawCapture:
    name: str
    data: bytes
    input_index: int
    entries: int  # How many were decided, up to the input that gave the capture.
    earliest: int  # Its lowest byte offset: the input that ends it reports it, or the next.


class DecidedTokens:
    """`entries[:num_sent]` have been sent, and are final. The others may yet be backtracked."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._bytes_of = tokenizer.token_bytes
        self.entries: list[DecidedToken] = []
        self.text = bytearray()
        self.num_sent = 0
        self.num_appended = 0  # Those that have joined the sequence's known tokens.
        # Appended tokens that were backtracked and not yet reported, each with the index it had.
        self.backtracked: list[tuple[int, DecidedToken]] = []
        # Every token that the constraint was advanced by, backtracked ones included.
        self.parser_inputs: list[int] = []
        self._captures: list[_RawCapture] = []
        self._num_reported = 0

    def add(self, token: int, origin: Origin, *, parsed: bool = False) -> DecidedToken:
        start = len(self.text)
        self.text += self._bytes_of(token)
        entry = DecidedToken(token, origin, start, len(self.text))
        self.entries.append(entry)
        if parsed:
            entry.input_index = len(self.parser_inputs)
            self.parser_inputs.append(token)
        return entry

    def truncate(self, count: int) -> int:
        """Keep `count` entries. Returns how many of the others had been appended."""
        if count < self.num_sent:
            raise ValueError("the grammar took back text that had been sent")
        dropped = [(count, entry) for entry in self.entries[count : self.num_appended]]
        self.backtracked = [(min(at, count), entry) for at, entry in self.backtracked] + dropped
        self.num_appended -= len(dropped)
        del self.entries[count:]
        del self.text[self.entries[-1].end if self.entries else 0 :]
        return len(dropped)

    def undo_inputs(self, first: int) -> None:
        del self.parser_inputs[first:]
        self._captures = [raw for raw in self._captures if raw.input_index <= first]

    def capture(self, name: str, data: bytes, entries: int, input_start: int) -> None:
        earliest = max(0, min(input_start, len(self.text)) - len(data))
        self._captures.append(_RawCapture(name, data, len(self.parser_inputs), entries, earliest))

    def captures(self) -> list[Capture]:
        """All captures so far, whether or not their text has been sent."""
        return [self._to_capture(raw, self._find(raw)) for raw in self._captures]

    def new_captures(self, *, complete: bool = False) -> tuple[Capture, ...]:
        """The unreported captures whose tokens have been sent; all, if the text is `complete`."""
        ready = []
        sent_bytes = self.entries[self.num_sent - 1].end if self.num_sent else 0
        for raw in self._captures[self._num_reported :]:
            at = self._find(raw)
            end = (raw.earliest + len(raw.data) + _MAX_CAPTURE_LAG_BYTES) if at is None else at
            settled = self.num_sent >= min(raw.entries, len(self.entries))
            if not (complete or (settled and end + len(raw.data) <= sent_bytes)):
                break
            ready.append(self._to_capture(raw, at))
        self._num_reported += len(ready)
        return tuple(ready)

    def _find(self, raw: _RawCapture) -> int | None:
        at = self.text.find(raw.data, raw.earliest)
        return None if at < 0 else at

    def _to_capture(self, raw: _RawCapture, at: int | None) -> Capture:
        logprob = None
        if at is not None:
            first = bisect_right(self.entries, at, key=_end)
            last = bisect_right(self.entries, at + len(raw.data) - 1, key=_end)
            scores = [entry.logprob for entry in self.entries[first : last + 1] if raw.data]
            if scores and all(scores):
                logprob = math.fsum(score.logprob for score in scores if score)
        name = raw.name.removeprefix(_APPEND)
        return Capture(name=name, data=raw.data, logprob=logprob, append=name != raw.name)
