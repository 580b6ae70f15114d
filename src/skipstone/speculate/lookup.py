"""N-gram drafting: what followed a choice's last tokens in its prompt, or in earlier replies."""

import hashlib
from collections.abc import Sequence

import skipstone._core as _core
from skipstone.backends.protocol import TokenMask
from skipstone.types import CacheKey

HISTORY_TOKENS = 2**19  # About 14 MB when full.
# Where online learning of the core's acceptance model starts. These weights were fitted to
# SmolLM2-360M's replies to chat, maths, retrieval, summary, translation and editing prompts.
_INITIAL_WEIGHTS = (
    -3.44,
    *(0.79, 0.54, 0.43, 2.1, 0.65),
    *(-0.53, 0.96, 0.56, 1.98, 0.3),
    *(-0.01, 0.26, -0.09, 0.63),
)
_LEARNING_RATE = 0.003


def new_history(tokens: int = HISTORY_TOKENS) -> _core.LookupHistory:
    """Room for the latest `tokens` of finished replies, which must be a power of two."""
    return _core.LookupHistory(tokens, _INITIAL_WEIGHTS, _LEARNING_RATE)


class NgramLookup:
    """One choice's index of its own text, and of the earlier replies that had its cache key."""

    def __init__(self, history: _core.LookupHistory, prompt: Sequence[int], key: CacheKey) -> None:
        digest = hashlib.blake2b(ascii(key).encode(), digest_size=8).digest()
        self._history, self._partition, self._prompt = history, int.from_bytes(digest), prompt
        self._seen = self._last = 0  # How many tokens are indexed, and the last of them.
        self._restart()

    def catch_up(self, tokens: Sequence[int]) -> None:
        """`tokens` are the prompt and the reply so far."""
        seen = self._seen
        if len(tokens) < seen or tokens[seen - 1] != self._last:  # Some were backtracked.
            self._restart()
        self._index.extend(tokens[self._seen :])
        self._seen, self._last = len(tokens), tokens[-1]

    def guess(
        self, tail: Sequence[int], limit: int, min_prob: float, mask: TokenMask | None = None
    ) -> tuple[list[int], list[float]]:
        """Tokens to follow the reply and `tail`, while their joint probability reaches `min_prob`.

        With each comes its probability if those before it are accepted. The first obeys `mask`.
        """
        return self._index.propose(tail, limit, min_prob, mask)

    def publish(self) -> None:
        self._index.add_to_history()

    def _restart(self) -> None:
        self._index = _core.LookupDrafter(self._history, self._partition, self._prompt)
        self._seen, self._last = len(self._prompt), self._prompt[-1]
