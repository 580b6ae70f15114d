"""A model's tokenizer, as llguidance wants it."""

from functools import lru_cache

from llguidance import LLTokenizer, TokenizerWrapper

from skipstone.engine.continuation import ContinuationTokenizer
from skipstone.grammar.lengths import MAX_FORCED
from skipstone.text.tokenizer import Tokenizer

_REMEMBERED_BYTES = 256


class _Vocabulary:
    """The engine's own bytes for each token, so that a grammar checks the text that is sent."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_token: int | None) -> None:
        self.eos_token_id = end_token
        # As wide as the logits: rows that only pad them have no bytes, and are never allowed.
        self.tokens = [tokenizer.token_bytes(token) for token in range(vocab_size)]
        self.special_token_ids = list(tokenizer.special_tokens)
        self._encode = ContinuationTokenizer(tokenizer).encode
        # A schema forces the same keys and punctuation again and again.
        self._recall = lru_cache(4096)(self._encode)

    def __call__(self, data: bytes) -> list[int]:
        if len(data) <= _REMEMBERED_BYTES:
            return self._recall(data)
        return self._encode(data[: 2 * MAX_FORCED])  # Enough for a parser to refuse the run.


def grammar_tokenizer(
    tokenizer: Tokenizer, vocab_size: int, eos_token_ids: frozenset[int]
) -> LLTokenizer:
    end_token = min((token for token in eos_token_ids if token < vocab_size), default=None)
    return LLTokenizer(TokenizerWrapper(_Vocabulary(tokenizer, vocab_size, end_token)))
