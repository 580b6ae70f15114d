"""Tokens to text, one at a time."""

import codecs
from collections.abc import Sequence, Set

from skipstone.text.tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    """Gives the text that each token adds after `prompt`, holding back an unfinished character."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int] = (),
        skip_special_tokens: bool = True,
        shown_ids: Set[int] = frozenset(),  # Special tokens that are never skipped.
    ) -> None:
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special_tokens if skip_special_tokens else {}
        self._shown = shown_ids
        self._first = all(token in self._skipped for token in prompt)
        self._utf8 = _Utf8Decoder(errors="replace")

    def push(self, token: int) -> str:
        if token in self._skipped and token not in self._shown:
            return ""
        data = self._tokenizer.token_bytes(token, first=self._first)
        self._first = False
        return self._utf8.decode(data)

    def flush(self) -> str:
        """End the text. A character that was cut short becomes U+FFFD."""
        return self._utf8.decode(b"", final=True)
