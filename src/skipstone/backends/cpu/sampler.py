"""Sampling and scoring on the C++ core."""

from collections.abc import Sequence

import skipstone._core as _core
from skipstone.backends.protocol import Floats, SampleRequest
from skipstone.types import TokenLogprob


class CpuSampler:
    def __init__(self, runtime: _core.Runtime) -> None:
        self.runtime = runtime

    def sample(self, logits: Floats, draws: Sequence[SampleRequest]) -> list[int]:
        return _core.sample(self.runtime, logits, draws)

    def score(
        self, logits: Floats, rows: Sequence[int], tokens: Sequence[int], top: Sequence[int]
    ) -> list[TokenLogprob]:
        scores = _core.compute_logprobs(
            self.runtime, logits, list(zip(rows, tokens, top, strict=True))
        )
        return [
            TokenLogprob(token, logprob, rank, tuple(top_logprobs))
            for token, (logprob, rank, top_logprobs) in zip(tokens, scores, strict=True)
        ]
