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
