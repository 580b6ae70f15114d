"""Tells a marker that the model spelt out from the special token that has the same text.

A marker in a user's message or a tool's result reaches the model as ordinary text, and the model
may quote it. Read as a marker, it would let a web page end the reasoning and make a call.
"""

import re
from collections import deque
from collections.abc import Collection, Sequence

from skipstone.text.tokenizer import Tokenizer


class SpeltMarkers:
    """Follows one reply. Its text may lag behind its tokens, so markers are paired by order."""

    def __init__(self, tokenizer: Tokenizer, markers: Collection[str]) -> None:
        self._tokenizer = tokenizer
        self._real = {
            id_: text for id_, text in tokenizer.special_tokens.items() if text in markers
        }
        self._pattern = re.compile("|".join(map(re.escape, self._real.values())) or "(?!)")
        self._longest = max(map(len, markers), default=0)
        self._is_spelt: deque[bool] = deque()  # Of each marker that the text has yet to show.
        self._token_tail = self._text_tail = ""
        self._length = 0

    def find(self, token_ids: Sequence[int], text: str) -> list[int]:
        """The positions in the reply at which spelt markers end, within this piece of it."""
        for token in token_ids:
            if token in self._real:
                self._is_spelt.append(False)
                self._token_tail = ""
            elif token not in self._tokenizer.special_tokens:
                piece = self._tokenizer.token_bytes(token).decode("latin-1")  # Markers are ASCII.
                ends, self._token_tail = self._scan(self._token_tail, piece)
                self._is_spelt += [True] * len(ends)
        ends, self._text_tail = self._scan(self._text_tail, text)
        spelt = [self._length + end for end in ends if self._is_spelt and self._is_spelt.popleft()]
        self._length += len(text)
        return spelt

    def _scan(self, tail: str, piece: str) -> tuple[list[int], str]:
        """Where markers end in `piece`, which follows `tail`; and the next tail."""
        ends = (found.end() - len(tail) for found in self._pattern.finditer(tail + piece))
        return [end for end in ends if end > 0], (tail + piece)[-self._longest :]
