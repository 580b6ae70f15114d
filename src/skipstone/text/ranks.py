"""Byte-level BPE from tokens in the order of their ranks, which is all that tiktoken stores."""

from collections.abc import Sequence

from skipstone.checkpoint.split_patterns import SplitRule
from skipstone.checkpoint.tokenizer_json import Json, TokenType, byte_level_tokenizer
from skipstone.text.alphabet import byte_decoder

# Finding a token's merges takes time in the square of its length. Real ones have 128 bytes at most.
_MAX_TOKEN_BYTES = 1024


def from_ranks(ranked: Sequence[bytes], pattern: str, special: Sequence[str] = ()) -> Json:
    """A tokenizer.json's contents. `pattern` finds words, and `special` takes the first ids."""
    if len(set(ranked)) < len(ranked):
        raise ValueError("a token or a rank is missing or repeated")
    if max(map(len, ranked), default=0) > _MAX_TOKEN_BYTES:
        raise ValueError(f"a token has more than {_MAX_TOKEN_BYTES} bytes")
    letters = {byte: letter for letter, byte in byte_decoder().items()}
    tokens = [data.decode("latin-1").translate(letters) for data in ranked]
    known = set(tokens)
    if not known.issuperset(letters.values()):
        raise ValueError("some bytes have no token")
    if len(known.union(special)) < len(tokens) + len(special):
        raise ValueError("a special token is repeated")
    # tiktoken joins whichever neighbours make the token of the lowest rank. So every way to cut a
    # token into two others is a merge, in the order of the ranks.
    merges = [
        (token[:cut], token[cut:])
        for token in tokens
        for cut in range(1, len(token))
        if token[:cut] in known and token[cut:] in known
    ]
    types = [TokenType.CONTROL] * len(special) + [TokenType.NORMAL] * len(tokens)
    rule = SplitRule((pattern,), ignore_merges=True)
    return byte_level_tokenizer([*special, *tokens], types, merges, rule)
