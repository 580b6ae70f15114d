"""Latency and throughput of any OpenAI-compatible server, under a prompt file's requests."""

import asyncio
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import cycle, islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from skipstone.bench.harness.results import BenchError, Report, new_report
from skipstone.bench.traffic import Job, Pace, Sent, payload_of, send_all
from skipstone.client import APIError, AsyncOpenAIClient, InvalidResponseError, Result
from skipstone.client.http import encode
from skipstone.client.result import cached_tokens, figure
from skipstone.datafiles.prompts import read_prompts
from skipstone.types import Progress

_METHOD = (
    "Each request is streamed and never retried, and every time is taken by the client. The CPU "
    "named is the client's. Token counts are those of each reply's usage.",
    "Time per output token is a reply's time from its first chunk to its last, over its tokens "
    "after the first. Throughput is over the whole run, prompts included. Failed requests are left "
    "out of every figure. Percentiles are interpolated.",
)
_PERCENTILES = (50, 90, 95, 99)
_SET_HERE = ("messages", "prompt", "stream", "n")


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What to send. The report repeats it, so it holds no key."""

    url: str
    prompts: Path
    field: str | None = None
    model: str | None = None  # The server's first, by default.
    requests: int | None = None  # One for each prompt, by default.
    max_tokens: int = 128
    raw: bool = False
    extra_body: Mapping[str, Any] | None = None
    timeout_s: float = 600


def bench_serve(plan: Plan, pace: Pace, api_key: str | None, progress: Progress) -> Report:
    extra = plan.extra_body or {}
    for name in _SET_HERE:
        if name in extra:
            raise BenchError(f"The benchmark sets `{name}` itself. Take it out of --extra-body.")
    prompts = read_prompts(plan.prompts, plan.field)
    chosen = list(islice(cycle(prompts), plan.requests or len(prompts)))

    async def run() -> tuple[str, list[Sent], float]:
        async with AsyncOpenAIClient(plan.url, api_key, plan.timeout_s) as client:
            model = await _choose_model(client, plan.model)
            shared = {"model": model, "max_tokens": plan.max_tokens, **extra}
            jobs: list[Job] = [(p.line, shared | payload_of(p, plan.raw)) for p in chosen]
            for _, payload in jobs[: len(prompts)]:
                encode(payload)  # What cannot be sent should fail now, not in mid-run.
            cpu_s = time.process_time()
            sent = await send_all(client, jobs, pace, progress)
            return model, sent, time.process_time() - cpu_s

    model, sent, cpu_s = asyncio.run(run())
    if not any(isinstance(each.outcome, Result) for each in sent):
        raise BenchError(
            f"Every request failed. The first, from line {sent[0].line}: {sent[0].outcome}"
        )
    summary = summarize(sent)
    return new_report(
        "serve",
        _METHOD,
        **asdict(plan) | {"prompts": str(plan.prompts), "model": model, "requests": len(sent)},
        **asdict(pace),
        repeated_prompts=max(0, len(sent) - len(prompts)),
        client_cpu_share=cpu_s / summary["duration_s"],
        **summary,
    )


async def _choose_model(client: AsyncOpenAIClient, named: str | None) -> str:
    """Asking also warms the client up, so that its own start is not timed as the server's."""
    try:
        listed = await client.models(max_retries=0)
    except (APIError, InvalidResponseError) as error:
        if isinstance(error, APIError) and error.status_code is None:
            raise
        if isinstance(error, APIError) and error.status_code == 401:
            raise BenchError(f"{error} Give the server's key with --api-key.") from error
        if not named:
            raise BenchError(
                f"Cannot list the models, so name one with --model. {error}"
            ) from error
        return named
    if not (named or listed):
        raise BenchError("The server lists no model. Name one with --model.")
    return named or listed[0]


def summarize(sent: Sequence[Sent]) -> dict[str, Any]:
    rows = [_row(each) for each in sent]
    good = [row for row in rows if row["error"] is None]
    duration_s = max(each.end_s for each in sent)
    results = [each.outcome for each in sent if isinstance(each.outcome, Result)]
    gaps = [b - a for result in results for a, b in pairwise(result.chunk_times_s)]

    def total(name: str) -> float | None:
        counts = [row[name] for row in good]
        return None if None in counts else sum(counts)

    totals = {name: total(name) for name in ("prompt_tokens", "cached_tokens", "output_tokens")}
    return {
        "duration_s": duration_s,
        "succeeded": len(good),
        "failed": len(rows) - len(good),
        "errors": [
            {"message": message, "count": count}
            for message, count in Counter(row["error"] for row in rows).most_common()
            if message is not None
        ],
        **totals,
        "requests_per_s": len(good) / duration_s,
        "output_tokens_per_s": totals["output_tokens"] and totals["output_tokens"] / duration_s,
        "latency": {
            "ttft_s": _distribution([row["ttft_s"] for row in good]),
            "time_per_output_token_s": _distribution([r["time_per_output_token_s"] for r in good]),
            "chunk_gap_s": _distribution(gaps),
            "wall_s": _distribution([row["wall_s"] for row in good]),
        },
        "results": rows,
    }


def _row(sent: Sent) -> dict[str, Any]:
    row = {"line": sent.line, "start_s": sent.start_s}
    if not isinstance(result := sent.outcome, Result):
        return {**row, "wall_s": sent.end_s - sent.start_s, "error": str(result)}
    times, tokens = result.chunk_times_s, figure(result.usage, "completion_tokens")
    decoded = (tokens or 0) - 1 if len(times) > 1 else 0
    return {
        **row,
        "wall_s": result.wall_s,
        "error": None,
        "ttft_s": times[0] if times else None,
        "time_per_output_token_s": (times[-1] - times[0]) / decoded if decoded > 0 else None,
        "prompt_tokens": figure(result.usage, "prompt_tokens"),
        "cached_tokens": cached_tokens(result.usage),
        "output_tokens": tokens,
        "finish_reason": result.finish_reason,
    }


def _distribution(values: Sequence[float | None]) -> dict[str, float] | None:
    known = [value for value in values if value is not None]
    if not known:
        return None
    marks = {f"p{percent}": float(np.percentile(known, percent)) for percent in _PERCENTILES}
    return {"count": len(known), "mean": float(np.mean(known)), **marks, "max": max(known)}
