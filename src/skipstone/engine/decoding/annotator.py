"""Adds captures and the trace to a guided choice's deltas, and counts its tokens for `Usage`."""

import math
from collections.abc import Iterable
from dataclasses import replace
from itertools import zip_longest

from skipstone.engine.decoding.decided import DecidedToken, DecidedTokens
from skipstone.engine.masks import is_allowed
from skipstone.engine.request import RequestState
from skipstone.types import Alternative, Delta, FinishReason, Origin, TokenTrace


def annotate(
    request: RequestState,
    decided: DecidedTokens,
    delta: Delta,
    entry: DecidedToken | None,
    finish: FinishReason | None,
) -> Delta:
    """Report the delta's token, `entry`, after those that were backtracked before it."""
    counters, tracing = request.counters, request.params.trace is not None
    trace: list[TokenTrace] = []
    if tracing and not decided.num_sent:
        request.prompt_trace = request.prompt_trace or list(_prompt_trace(request))
        trace += request.prompt_trace
    reported: list[tuple[DecidedToken, Origin]] = []
    while decided.backtracked and decided.backtracked[0][0] <= decided.num_sent:
        reported.append((decided.backtracked.pop(0)[1], "backtracked"))
        counters.backtracked += 1
    if entry:
        reported.append((entry, entry.origin))
        decided.num_sent += 1
    for each, origin in reported:
        if not each.billed:
            counters.speculated += each.sampled
            counters.forced += not each.sampled
        if tracing:
            trace.append(_trace(request, each, origin))
            each.mask = None
    captures = decided.new_captures(complete=finish == "stop")
    if tracing or captures:
        return replace(delta, captures=captures, trace=tuple(trace) if tracing else None)
    return delta


def _prompt_trace(request: RequestState) -> Iterable[TokenTrace]:
    for at, (token, score) in enumerate(zip_longest(request.prompt, request.prompt_logprobs)):
        origin: Origin = "cached" if at < request.counters.cached else "input"
        yield _trace(request, DecidedToken(token, origin, logprob=score), origin)


def _trace(request: RequestState, entry: DecidedToken, origin: Origin) -> TokenTrace:
    bytes_of, score = request.tokenizer.token_bytes, entry.logprob
    top = tuple(
        Alternative(
            token_id=other,
            data=bytes_of(other),
            prob=math.exp(logprob),
            masked=not is_allowed(entry.mask, other),
        )
        for other, logprob in (score.top[: request.params.trace] if score else ())
    )
    return TokenTrace(
        token_id=entry.token,
        data=bytes_of(entry.token),
        origin=origin,
        prob=math.exp(score.logprob) if score else None,
        latency_ms=entry.latency_ms,
        top=top,
    )
