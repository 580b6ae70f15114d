"""Latency and throughput of any OpenAI-compatible server, under a prompt file's requests."""

import asyncio
import json
import os
import random
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate, cycle, islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from skipstone.bench.harness.results import BenchError, Report, check_plot, new_report, safe_label
from skipstone.bench.harness.tables import Drawing, new_table
from skipstone.client import APIError, AsyncOpenAIClient, InvalidResponseError, Result
from skipstone.client.http import encode
from skipstone.client.result import cached_tokens, first_number
from skipstone.datafiles.prompts import Prompt, read_prompts
from skipstone.types import Progress

_METHOD = (
    "Each request is streamed and never retried, and every time is taken by the client. The CPU "
    "named is the client's. Token counts are those of each reply's usage.",
    "Time per output token is a reply's time from its first chunk to its last, over its tokens "
    "after the first. Throughput is over the whole run, prompts included. Failed requests are left "
    "out of every figure. Percentiles are interpolated.",
)
_PERCENTILES = (50, 90, 95, 99)
_RESERVED_FIELDS = ("messages", "prompt", "stream", "n")
_LATENCY_TITLES = {
    "ttft_s": "Time to first token",
    "time_per_output_token_s": "Time per output token",
    "chunk_gap_s": "Between chunks",
    "wall_s": "Whole request",
}
# The flags that a report repeats as they were given. The API key must never be one.
_REPORTED_FLAGS = ("url", "field", "max_tokens", "raw", "extra_body", "seed")


class SentRequest(NamedTuple):
    line: int  # Of the prompt file.
    start_s: float  # From the start of the run, as is `end_s`.
    end_s: float
    outcome: Result | APIError | InvalidResponseError


def measure(args: Namespace, progress: Progress) -> Report:
    _check_flags(args)
    prompts = read_prompts(args.prompts, args.field)
    args.concurrency = None if args.rate else args.concurrency or 1
    api_key = args.api_key or os.environ.get("SKIPSTONE_API_KEY")

    async def run() -> tuple[str, list[SentRequest], float]:
        async with AsyncOpenAIClient(args.url, api_key, args.timeout) as client:
            model = await _choose_model(client, args.model)
            shared = {"model": model, "max_tokens": args.max_tokens, **(args.extra_body or {})}
            bodies = [(p.line, shared | _prompt_fields(p, args.raw)) for p in prompts]
            for _, body in bodies[: args.requests]:
                encode(body)  # What cannot be sent should fail now, not in mid-run.
            requests = list(islice(cycle(bodies), args.requests or len(bodies)))
            cpu_s = time.process_time()
            sent = await _send_all(client, requests, args, progress)
            return model, sent, time.process_time() - cpu_s

    model, sent, cpu_s = asyncio.run(run())
    summary = summarize(sent)
    if not summary["succeeded"]:
        raise BenchError(
            f"Every request failed. The first, from line {sent[0].line}: {sent[0].outcome}"
        )
    return new_report(
        "serve",
        _METHOD,
        **{name: getattr(args, name) for name in _REPORTED_FLAGS},
        prompts=str(args.prompts),
        model=model,
        requests=len(sent),
        timeout_s=args.timeout,
        concurrency=args.concurrency,
        rate_per_s=args.rate,
        repeated_prompts=max(0, len(sent) - len(prompts)),
        client_cpu_share=cpu_s / summary["duration_s"],
        **summary,
    )


def _check_flags(args: Namespace) -> None:
    if args.plot:
        check_plot(args.plot)
    for file in filter(None, (args.output, args.plot)):
        if file.is_dir() or not os.access(file if file.exists() else file.parent, os.W_OK):
            raise BenchError(f"Cannot write {file}. Name a file in a folder that you can write to.")
        if file.resolve() == args.prompts.resolve():
            raise BenchError(f"{file} is the prompt file. Save the results under another name.")
    for name in _RESERVED_FIELDS:
        if name in (args.extra_body or {}):
            raise BenchError(f"The benchmark sets `{name}` itself. Take it out of --extra-body.")


def _prompt_fields(prompt: Prompt, raw: bool) -> dict[str, Any]:
    """Token ids always go to /completions, and a conversation always to /chat/completions."""
    if prompt.token_ids is not None:
        return {"prompt": prompt.token_ids}
    if raw and prompt.text is not None:
        return {"prompt": prompt.text}
    tools = prompt.record.get("tools")
    offered = {"tools": tools} if tools and isinstance(tools, list) else {}
    return {"messages": prompt.question(), **offered}


def poisson_arrivals_s(requests: int, rate_per_s: float, seed: int) -> list[float]:
    """Start times as independent users would make them. The first is at once."""
    rng = random.Random(seed)
    return list(accumulate((rng.expovariate(rate_per_s) for _ in range(requests - 1)), initial=0.0))


async def _send_all(
    client: AsyncOpenAIClient,
    requests: Sequence[tuple[int, dict[str, Any]]],
    args: Namespace,
    progress: Progress,
) -> list[SentRequest]:
    """Send each (line, body), and return the outcomes in order. A failure is never retried."""
    sent: dict[int, SentRequest] = {}
    unsent = iter(range(len(requests)))
    began_at = time.perf_counter()

    async def send(indices: Iterable[int]) -> None:
        for index in indices:
            line, body = requests[index]
            start_s = time.perf_counter() - began_at
            outcome: Result | APIError | InvalidResponseError
            try:
                outcome = await client.complete(body, stream=True, max_retries=0)
            except (APIError, InvalidResponseError) as error:
                outcome = error.with_traceback(None)
            sent[index] = SentRequest(line, start_s, time.perf_counter() - began_at, outcome)
            progress("Requests", len(sent), len(requests))

    progress("Requests", 0, len(requests))
    async with asyncio.TaskGroup() as tasks:
        if args.rate:  # Open loop: a request starts on time, however many are unfinished.
            for index, due_s in enumerate(poisson_arrivals_s(len(requests), args.rate, args.seed)):
                await asyncio.sleep(began_at + due_s - time.perf_counter())
                tasks.create_task(send([index]))
        else:  # Closed loop: a request starts when another ends.
            for _ in range(min(args.concurrency, len(requests))):
                tasks.create_task(send(unsent))
    return [sent[index] for index in range(len(requests))]


async def _choose_model(client: AsyncOpenAIClient, named: str | None) -> str:
    """Listing the models also warms the client up, so that its start is not timed."""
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


def summarize(sent: Sequence[SentRequest]) -> dict[str, Any]:
    rows = [_result_row(each) for each in sent]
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


def _result_row(sent: SentRequest) -> dict[str, Any]:
    row = {"line": sent.line, "start_s": sent.start_s}
    if not isinstance(result := sent.outcome, Result):
        return {**row, "wall_s": sent.end_s - sent.start_s, "error": str(result)}
    times, tokens = result.chunk_times_s, first_number(result.usage, "completion_tokens")
    decoded = (tokens or 0) - 1 if len(times) > 1 else 0
    return {
        **row,
        "wall_s": result.wall_s,
        "error": None,
        "ttft_s": times[0] if times else None,
        "time_per_output_token_s": (times[-1] - times[0]) / decoded if decoded > 0 else None,
        "prompt_tokens": first_number(result.usage, "prompt_tokens"),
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


def draw(report: Report) -> Drawing:
    pace = "{rate_per_s:g} a second" if report["rate_per_s"] else "{concurrency} at once"
    yield f"Requests: {report['requests']:,}, {pace.format_map(report)}"
    yield "In {duration_s:,.1f} s, {requests_per_s:,.2f} were answered a second.".format_map(report)
    if None in (report["output_tokens"], report["prompt_tokens"]):
        yield "The server does not report token counts."
    else:
        yield (
            "Tokens: {prompt_tokens:,} in prompts ({cached_tokens:,} cached) and "
            "{output_tokens:,} out, at {output_tokens_per_s:,.1f} a second"
        ).format_map(report)
    yield f"The client used {report['client_cpu_share']:.1%} of a core."
    if repeated := report["repeated_prompts"]:
        yield f"Repeated prompts, which a server's cache may have helped: {repeated:,}"
    yield from (f"Failed ({e['count']:,}): {e['message'][:300]}" for e in report["errors"][:5])
    stats = ("mean", *(f"p{percent}" for percent in _PERCENTILES), "max")
    table = new_table("Milliseconds", *stats)
    for key, seconds in report["latency"].items():
        cells = (f"{seconds[stat] * 1e3:,.1f}" if seconds else "-" for stat in stats)
        table.add_row(_LATENCY_TITLES[key], *cells)
    yield table


def finish(args: Namespace, report: Report) -> None:
    try:  # Written in place, so that these may be devices or pipes.
        if file := args.output:
            file.write_text(json.dumps(report, indent=2, allow_nan=False) + "\n")
        if file := args.plot:
            _plot(report, file)
    except OSError as error:
        raise BenchError(f"Cannot write {file}: {error.strerror}. Choose another.") from error
    if report["failed"]:
        raise BenchError(f"{report['failed']:,} of {report['requests']:,} requests failed.")


def _plot(report: Report, file: Path) -> None:
    """A timeline of the requests, and the distributions of two of their latencies."""
    from matplotlib.figure import Figure

    latencies = ["ttft_s", "time_per_output_token_s"]
    picture = Figure(figsize=(10, 7), layout="constrained")
    axes = picture.subplot_mosaic([["timeline", "timeline"], [*latencies]])
    title = f"{safe_label(report['model'][:80])}: {report['requests_per_s']:.2f} requests a second"
    picture.suptitle(title, parse_math=False)

    bars: dict[tuple[str, str], list[tuple[int, float, float]]] = {}
    for number, row in enumerate(report["results"], 1):
        start, end = row["start_s"], row["start_s"] + row["wall_s"]
        if row["error"] is not None:
            bars.setdefault(("Failed", "tab:red"), []).append((number, start, end))
            continue
        first = end if row["ttft_s"] is None else start + row["ttft_s"]
        bars.setdefault(("Before the first token", "tab:orange"), []).append((number, start, first))
        bars.setdefault(("Decoding", "tab:blue"), []).append((number, first, end))
    timeline, width = axes["timeline"], min(6.0, max(0.5, 150 / len(report["results"])))
    for (label, colour), spans in bars.items():
        numbers, starts, ends = zip(*spans, strict=True)
        timeline.hlines(numbers, starts, ends, colors=colour, linewidth=width, label=label)
    timeline.set(xlabel="Seconds from the start", ylabel="Request")
    timeline.locator_params(axis="y", integer=True)
    timeline.legend(loc="upper left")

    for key in latencies:
        if values := [1e3 * row[key] for row in report["results"] if row.get(key) is not None]:
            axes[key].ecdf(values)
        axes[key].set(xlabel=f"{_LATENCY_TITLES[key]}, ms", ylabel="Share of requests")
        axes[key].grid(alpha=0.3)
    picture.savefig(file, dpi=120)
