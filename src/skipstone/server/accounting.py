"""Captures, traces and guidance's `TokenUsage`, as JSON."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from skipstone.server.http.wire import Json
from skipstone.text.tokenizer import Tokenizer
from skipstone.types import Alternative, Capture, Delta, TokenTrace, Usage

USAGE_COUNTS = (
    "input_tokens",
    "cached_input_tokens",
    "forward_passes",
    "cached_output_tokens",
    "ff_tokens",
    "output_tokens",
    "round_trips",
)
USAGE_FIGURES = ("token_savings", "total_latency_ms", "avg_latency_ms", "ttft_ms", "ttfm_ms")
USAGE_SERIES = ("mask_times_ms", "mask_overheads_ms")


def token_usage(usages: Sequence[Usage]) -> Json:
    """It has times, so it stays out of `usage`, which is the same whenever a request is sent."""
    # The series are joined apart, since each sum would copy them again.
    bare = (replace(usage, mask_times_ms=(), mask_overheads_ms=()) for usage in usages)
    total = reduce(operator.add, bare)
    series = {
        name: [round(ms, 3) for usage in usages for ms in getattr(usage, name)]
        for name in USAGE_SERIES
    }
    return {name: getattr(total, name) for name in (*USAGE_COUNTS, *USAGE_FIGURES)} | series


def annotations(tokenizer: Tokenizer, delta: Delta) -> dict[str, list[Json]]:
    """What a delta adds to its choice's `captures` and `trace`."""
    fields = {}
    if delta.captures:
        fields["captures"] = [_capture(capture) for capture in delta.captures]
    if delta.trace:
        fields["trace"] = [_line(tokenizer, line) for line in delta.trace]
    return fields


def _capture(capture: Capture) -> Json:
    return {name: getattr(capture, name) for name in ("name", "text", "logprob", "append")}


def _line(tokenizer: Tokenizer, line: TokenTrace) -> Json:
    def token(each: TokenTrace | Alternative) -> Json:
        text = tokenizer.token_text(each.token_id)
        return {"token_id": each.token_id, "token": text, "bytes": [*each.data], "prob": each.prob}

    top = [token(other) | {"masked": other.masked} for other in line.top]
    return token(line) | {"origin": line.origin, "latency_ms": line.latency_ms, "top": top}
