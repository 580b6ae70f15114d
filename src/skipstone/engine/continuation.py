"""Tokenizes text that goes into the middle of a reply."""

from contextlib import suppress
from functools import cached_property

from skipstone.text.tokenizer import Tokenizer


class ContinuationTokenizer:
    """Unlike `Tokenizer`, it adds no space, normalizes nothing and never gives a special token."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer

    def encode(self, data: bytes) -> list[int]:
        """The tokens of `data`. They stop short at a byte for which the model has no token."""
        with suppress(UnicodeDecodeError):
            text = data.decode()
            # A newline takes the space that SentencePiece puts before a text.
            for prefix in ("", "\n"):
                ids = self.tokenizer.encode(prefix + text, add_special_tokens=False)
                if (exact := self._exact_suffix(ids, data)) is not None:
                    return exact
        return self._encode_greedily(data)

    def _exact_suffix(self, ids: list[int], data: bytes) -> list[int] | None:
        """The last of `ids`, if those are ordinary tokens that add exactly `data`."""
        at, end = len(ids), len(data)
        while end and at and ids[at - 1] not in self.tokenizer.special_tokens:
            piece = self.tokenizer.token_bytes(ids[at - 1])
            if not data.endswith(piece, 0, end):
                break
            at, end = at - 1, end - len(piece)
        return None if end else ids[at:]

    def _encode_greedily(self, data: bytes) -> list[int]:
        by_bytes, longest = self._vocabulary
        ids, at = [], 0
        while at < len(data):
            pieces = (data[at : at + size] for size in range(min(longest, len(data) - at), 0, -1))
            if (piece := next((piece for piece in pieces if piece in by_bytes), None)) is None:
                break
            ids.append(by_bytes[piece])
            at += len(piece)
        return ids

    @cached_property
    def _vocabulary(self) -> tuple[dict[bytes, int], int]:
        tokenizer = self.tokenizer
        ordinary = (t for t in range(tokenizer.vocab_size) if t not in tokenizer.special_tokens)
        by_bytes = {tokenizer.token_bytes(token): token for token in ordinary}
        return by_bytes, max(map(len, by_bytes))
