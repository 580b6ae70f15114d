"""Token masks, in the layout that samplers and grammar libraries share."""

from collections.abc import Collection

import numpy as np

from skipstone.backends.protocol import TokenMask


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


def intersect(mask: TokenMask, wish: TokenMask | None) -> TokenMask:
    """The tokens in both; or all of `mask`, if `wish` would leave none."""
    if wish is None:
        return mask
    both = mask[: len(wish)] & wish
    return both if both.any() else mask
