"""Token bitmasks, in the layout that samplers and grammar libraries share, and `bad_words`."""

from collections.abc import Collection, Iterable, Sequence

import numpy as np

from skipstone.backends.protocol import TokenMask
from skipstone.errors import RequestError
from skipstone.text.tokenizer import Tokenizer


def token_mask(
    vocab_size: int, allowed: Collection[int] | None, banned: Collection[int] = ()
) -> TokenMask | None:
    """The `allowed` tokens (all, if None) less the `banned` ones; None if that is all of them."""
    if allowed is None and not banned:
        return None
    bits = np.zeros(-(-vocab_size // 32) * 32, dtype=bool)
    bits[slice(vocab_size) if allowed is None else list(allowed)] = True
    bits[[token for token in banned if 0 <= token < vocab_size]] = False
    return np.packbits(bits, bitorder="little").view("<u4")


def ban_tokens(mask: TokenMask | None, vocab_size: int, banned: Collection[int]) -> TokenMask:
    """A copy of `mask` less a few tokens."""
    words = np.full(-(-vocab_size // 32), 2**32 - 1, "<u4") if mask is None else mask.copy()
    for token in banned:
        words[token // 32] &= ~np.uint32(1 << token % 32)
    return words


def allow_tokens(mask: TokenMask, allowed: Collection[int]) -> TokenMask:
    """A copy of `mask` with a few more tokens."""
    words = mask.copy()
    for token in allowed:
        words[token // 32] |= np.uint32(1 << token % 32)
    return words


def single_token_mask(vocab_size: int, token: int) -> TokenMask:
    return allow_tokens(np.zeros(-(-vocab_size // 32), "<u4"), (token,))


def is_allowed(mask: TokenMask | None, token: int) -> bool:
    return mask is None or bool(int(mask[token // 32]) >> token % 32 & 1)


def intersect(mask: TokenMask, preferred: TokenMask | None) -> TokenMask:
    """The tokens in both; or all of `mask`, if that would leave none."""
    if preferred is None:
        return mask
    both = mask[: len(preferred)] & preferred
    return both if both.any() else mask


def encode_bad_words(words: Sequence[str], tokenizer: Tokenizer) -> tuple[tuple[int, ...], ...]:
    """Each word's tokens, as at the start of a text and as after a space."""
    runs: dict[tuple[int, ...], None] = {}
    for word in words:
        bare = word.lstrip() or word
        try:
            encodings = [
                tuple(tokenizer.encode(text, add_special_tokens=False))
                for text in (bare, " " + bare)
            ]
        except RequestError:
            raise RequestError("`bad_words` must be valid Unicode text.", "bad_words") from None
        if encodings[0]:  # If the tokenizer drops the word, the second is only a space.
            runs.update(dict.fromkeys(encodings))
    return tuple(runs)


class BadWords:
    """Token sequences that a reply may not complete: the last token of each is masked."""

    def __init__(self, runs: Iterable[tuple[int, ...]]) -> None:
        self._endings: dict[tuple[int, ...], list[int]] = {}
        for run in runs:
            self._endings.setdefault(run[:-1], []).append(run[-1])
        self.single_tokens = self._endings.pop((), [])
        self._lengths = {len(start) for start in self._endings}

    def after(self, history: Sequence[int], prompt_len: int) -> list[int]:
        """The tokens that would complete a longer word which the reply has begun."""
        return [
            token
            for length in self._lengths
            if length <= len(history) - prompt_len
            for token in self._endings.get(tuple(history[-length:]), ())
        ]
