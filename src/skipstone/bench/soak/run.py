"""Starting the soak's two servers, and holding what it finds against its checks."""

import asyncio
import statistics
import tempfile
from collections.abc import Sequence
from contextlib import AbstractContextManager, aclosing
from functools import partial
from pathlib import Path

import psutil

from skipstone.bench.harness.model import prepare_model
from skipstone.bench.harness.results import Report, Subject, new_report
from skipstone.bench.harness.servers import Server, run_server, skipstone_command
from skipstone.bench.soak.cases import FEATURES, Json
from skipstone.bench.soak.phases import MAX_QUEUE, MAX_SEQUENCES, Findings, Soak
from skipstone.bench.soak.replies import Caller
from skipstone.types import Progress

KV_TOKENS = 1024
MOST_GROWTH = 0.05
_WARM_UP = 0.2  # Of the run.
_OVERLOAD_S = 30
_ENGINE_COUNTS = ("num_preemptions", "prefix_cache_hits", "spec_decode_num_accepted_tokens")
_METHOD = (
    f"The server has a KV cache of {KV_TOKENS:,} tokens, a batch of {MAX_SEQUENCES} and a queue of "
    f"{MAX_QUEUE}. A second server, without the prefix cache, speculation or fast-forward, answers "
    "each new request alone. Replies must equal its own in every token, log-probability and "
    "hidden state.",
    "Clients come in waves, and after each the idle server's pages and resident memory are read. "
    "Growth compares the last tenth of those readings with the tenth that ends the warm-up, which "
    "is a fifth of the run.",
    "Then requests arrive at ten times the rate that a full batch serves. The server has recovered "
    "if it next answers one that needs its whole queue.",
)


def bench_soak(
    subject: Subject, *, seconds: float, speculate: str, seed: int, progress: Progress
) -> Report:
    facts = prepare_model(subject, progress)

    def serve(name: str, *options: str) -> AbstractContextManager[Server]:
        sizes = ["--kv-cache-tokens", KV_TOKENS, "--max-num-seqs", MAX_SEQUENCES]
        sizes += ["--max-model-len", min(KV_TOKENS, facts.max_model_len), "--max-queue", MAX_QUEUE]
        rest = ["--hidden-states-dir", Path(folder, name), "--log-level", "warning", *options]
        return run_server(f"The {name}", skipstone_command(subject, *map(str, sizes + rest)))

    with (
        tempfile.TemporaryDirectory(prefix="skipstone-soak-") as folder,
        serve("server", f"--speculate={speculate}") as server,
        serve("reference", "--no-enable-prefix-caching") as reference,
    ):
        results = asyncio.run(_soak(server, reference, seconds, seed, progress))
    return new_report(
        "soak",
        _METHOD,
        model=subject.model,
        quantization=subject.quantization,
        threads=facts.threads,
        isa=facts.isa,
        seed=seed,
        **results,
    )


async def _soak(
    server: Server, reference: Server, seconds: float, seed: int, progress: Progress
) -> Json:
    resident_bytes = partial(_resident_bytes, server.process)
    async with (
        aclosing(Caller(server.address)) as caller,
        aclosing(Caller(reference.address)) as alone,
    ):
        soak = Soak(caller, alone, seed, resident_bytes)
        await soak.mix(seconds, lambda done: progress("Soaking", int(done), int(seconds)))
        metrics = await caller.metrics()
        overload = await soak.overload(min(_OVERLOAD_S, seconds / 4)) if resident_bytes() else None
    found = soak.findings
    return {
        "seconds": found.memory[-1][0] if found.memory else 0,
        "replies": {feature: found.features[feature] for feature in FEATURES},
        **{name: found.counts[name] for name in ("cases", "streams", "hang_ups", "bad_requests")},
        "engine": {name: int(metrics.get(f"{name}_total", 0)) for name in _ENGINE_COUNTS},
        "memory": found.memory,
        "overload": overload,
        "checks": _checks(found, overload),
        "examples": found.examples,
    }


def _checks(found: Findings, overload: Json | None) -> list[Json]:
    """`overload` is None if the server ended before that phase."""
    growth = memory_growth(found.memory)
    refused, recovered = (overload["refused"], overload["recovered"]) if overload else (0, False)
    checks = [
        ("wrong", "Wrong replies", found.counts["wrong"], not found.counts["wrong"]),
        ("5xx", "5xx replies", found.counts["5xx"], not found.counts["5xx"]),
        ("unanswered", "Unanswered", found.counts["unanswered"], not found.counts["unanswered"]),
        ("leaked_pages", "Leaked pages", found.leaked_pages, not found.leaked_pages),
        ("memory_growth", "Memory growth after warm-up", growth, growth < MOST_GROWTH),
        ("refused", "429s under overload", refused, refused > 0),
        ("recovered", "Recovered from overload", recovered, recovered),
    ]
    return [dict(zip(("name", "title", "value", "passed"), row, strict=True)) for row in checks]


def memory_growth(readings: Sequence[tuple[float, int]]) -> float:
    if not readings:
        return 0.0
    sizes = [size for _, size in readings]
    tenth, warm = max(1, len(sizes) // 10), max(1, round(_WARM_UP * len(sizes)))
    return statistics.median(sizes[-tenth:]) / statistics.median(sizes[warm - tenth : warm]) - 1


def _resident_bytes(process: psutil.Process) -> int | None:
    try:
        return process.memory_info().rss or None  # One that has ended, unreaped, has none.
    except psutil.Error:
        return None
