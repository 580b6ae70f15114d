"""The lines of a trace."""

import math
from collections.abc import Sequence

from skipstone.backends.protocol import TokenMask
from skipstone.engine.masks import is_allowed
from skipstone.text.tokenizer import Tokenizer
from skipstone.types import Alternative, Origin, TokenLogprob, TokenTrace


class Tracer:
    def __init__(self, tokenizer: Tokenizer, alternatives: int) -> None:
        self._bytes_of = tokenizer.token_bytes
        self._alternatives = alternatives

    def prompt(
        self, tokens: Sequence[int], cached: int, scores: Sequence[TokenLogprob | None]
    ) -> list[TokenTrace]:
        return [
            self.line(
                token,
                "cached" if at < cached else "input",
                scores[at] if at < len(scores) else None,
            )
            for at, token in enumerate(tokens)
        ]

    def line(
        self,
        token: int,
        origin: Origin,
        score: TokenLogprob | None,
        mask: TokenMask | None = None,
        latency_ms: float = 0.0,
    ) -> TokenTrace:
        top = tuple(
            Alternative(
                token_id=other,
                data=self._bytes_of(other),
                prob=math.exp(logprob),
                masked=not is_allowed(mask, other),
            )
            for other, logprob in (score.top[: self._alternatives] if score else ())
        )
        return TokenTrace(
            token_id=token,
            data=self._bytes_of(token),
            origin=origin,
            prob=math.exp(score.logprob) if score else None,
            latency_ms=latency_ms,
            top=top,
        )
