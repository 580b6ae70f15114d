"""Adds captures and the trace to a guided choice's deltas, and counts its tokens for `Usage`."""

import math
from collections.abc import Iterable
from dataclasses import replace
from itertools import zip_longest

from skipstone.engine.decoding.decided import DecidedToken, DecidedTokens
from skipstone.engine.masks import is_allowed
from skipstone.engine.request import RequestState
from skipstone.types import Alternative, Delta, FinishReason, Origin, TokenTrace


class DeltaAnnotator:
    def __init__(self, request: RequestState, decided: DecidedTokens) -> None:
        self._request = request
        self._decided = decided
        # Backtracked tokens that no delta has reported yet, each with the index that it had.
        self._dropped: list[tuple[int, DecidedToken]] = []

    def record_backtrack(self, count: int, dropped: Iterable[DecidedToken]) -> None:
        """Only `count` tokens remain, and those in `dropped` had joined the sequence."""
        self._dropped = [(min(at, count), entry) for at, entry in self._dropped]
        self._dropped += [(count, entry) for entry in dropped]

    def annotate(
        self, delta: Delta, entry: DecidedToken | None, finish: FinishReason | None
    ) -> Delta:
        """Report the delta's token, `entry`, after those that were backtracked before it."""
        decided, counters = self._decided, self._request.counters
        tracing = self._request.params.trace is not None
        trace = list(self._prompt_trace()) if tracing and not decided.num_sent else []
        reported: list[tuple[DecidedToken, Origin]] = []
        while self._dropped and self._dropped[0][0] <= decided.num_sent:
            reported.append((self._dropped.pop(0)[1], "backtracked"))
            counters.backtracked += 1
        if entry:
            reported.append((entry, entry.origin))
            decided.num_sent += 1
        for each, origin in reported:
            if not each.billed:
                counters.speculated += each.sampled
                counters.forced += not each.sampled
            if tracing:
                trace.append(self._trace(each, origin))
                each.mask = None
        captures = decided.new_captures(complete=finish == "stop")
        if tracing or captures:
            return replace(delta, captures=captures, trace=tuple(trace) if tracing else None)
        return delta

    def _prompt_trace(self) -> Iterable[TokenTrace]:
        request = self._request
        if not request.prompt_trace:
            scored = zip_longest(request.prompt, request.prompt_logprobs)
            for at, (token, score) in enumerate(scored):
                origin: Origin = "cached" if at < request.counters.cached else "input"
                entry = DecidedToken(token, origin, logprob=score)
                request.prompt_trace.append(self._trace(entry, origin))
        return request.prompt_trace

    def _trace(self, entry: DecidedToken, origin: Origin) -> TokenTrace:
        bytes_of, score = self._request.tokenizer.token_bytes, entry.logprob
        top = tuple(
            Alternative(
                token_id=other,
                data=bytes_of(other),
                prob=math.exp(logprob),
                masked=not is_allowed(entry.mask, other),
            )
            for other, logprob in (score.top[: self._request.params.trace] if score else ())
        )
        return TokenTrace(
            token_id=entry.token,
            data=bytes_of(entry.token),
            origin=origin,
            prob=math.exp(score.logprob) if score else None,
            latency_ms=entry.latency_ms,
            top=top,
        )
