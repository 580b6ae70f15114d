"""The soak test: every feature at once, for long enough to show wrong replies and leaks."""

import asyncio
import statistics
import tempfile
from argparse import Namespace
from collections.abc import Sequence
from contextlib import AbstractContextManager, aclosing
from functools import partial
from pathlib import Path

import psutil

from skipstone.bench.harness.model import EngineSpec, PackedModel
from skipstone.bench.harness.results import BenchError, Report, new_report
from skipstone.bench.harness.servers import ServerProcess
from skipstone.bench.harness.tables import Drawing, new_table
from skipstone.bench.soak.client import SoakClient
from skipstone.bench.soak.phases import MAX_QUEUE, MAX_SEQUENCES, Soak, SoakFindings
from skipstone.bench.soak.requests import FEATURES, Json
from skipstone.types import Progress

_KV_TOKENS = 1024
_MAX_GROWTH = 0.05
_WARM_UP_SHARE = 0.2
_OVERLOAD_S = 30
_ENGINE_COUNTS = ("num_preemptions", "prefix_cache_hits", "spec_decode_num_accepted_tokens")
_METHOD = (
    f"The server has a KV cache of {_KV_TOKENS:,} tokens, a batch of {MAX_SEQUENCES} and a queue "
    f"of {MAX_QUEUE}. A second server, without the prefix cache, speculation or fast-forward, "
    "answers each new request alone. Replies must equal its own in every token, log-probability "
    "and hidden state.",
    "Clients come in waves, and after each the idle server's pages and resident memory are read. "
    "Growth compares the last tenth of those readings with the tenth that ends the warm-up, which "
    "is a fifth of the run.",
    "Then requests arrive at ten times the rate that a full batch serves. The server has recovered "
    "if it next answers one that needs its whole queue.",
)


def measure(args: Namespace, progress: Progress) -> Report:
    model = PackedModel(EngineSpec.from_args(args), progress)
    context = min(_KV_TOKENS, model.info.max_model_len)

    def serve(name: str, option: str) -> AbstractContextManager[ServerProcess]:
        options = ["--kv-cache-tokens", _KV_TOKENS, "--max-model-len", context]
        options += ["--max-num-seqs", MAX_SEQUENCES, "--max-queue", MAX_QUEUE]
        options += ["--hidden-states-dir", Path(folder, name), "--log-level", "warning"]
        return model.spec.serve(*options, option, label=f"The {name}")

    with (
        tempfile.TemporaryDirectory(prefix="skipstone-soak-") as folder,
        serve("server", f"--speculate={args.speculate}") as server,
        serve("reference", "--no-enable-prefix-caching") as reference,
    ):
        results = asyncio.run(_soak(server, reference, args.seconds, args.seed, progress))
    return new_report("soak", _METHOD, **model.facts, seed=args.seed, **results)


def draw(report: Report) -> Drawing:
    replies = report["replies"]
    yield (
        f"In {report['seconds']:,.0f} s: {sum(replies.values()):,} replies compared, "
        f"{report['hang_ups']:,} hang-ups and {report['bad_requests']:,} bad requests"
    )
    yield ", ".join(f"{feature} {count:,}" for feature, count in replies.items())
    yield (
        "{num_preemptions:,} preemptions, {prefix_cache_hits:,} cached tokens and "
        "{spec_decode_num_accepted_tokens:,} draft tokens accepted"
    ).format_map(report["engine"])
    if overload := report["overload"]:
        yield (
            "Overload: {offered_per_s:,.1f} requests a second against {capacity_per_s:,.1f}; "
            "idle again after {recovery_s:.1f} s"
        ).format_map(overload)
    table = new_table("Check", "Found", "")
    show = {bool: lambda yes: "yes" if yes else "no", int: "{:,}".format, float: "{:+.1%}".format}
    for check in report["checks"]:
        value = show[type(check["value"])](check["value"])
        table.add_row(check["title"], value, "passed" if check["passed"] else "FAILED")
    yield table


def finish(args: Namespace, report: Report) -> None:
    if failed := [check["title"] for check in report["checks"] if not check["passed"]]:
        raise BenchError(
            f"The soak failed these checks: {'; '.join(failed)}. With --json, `examples` has the "
            "first requests at fault."
        )


async def _soak(
    server: ServerProcess, reference: ServerProcess, seconds: float, seed: int, progress: Progress
) -> Json:
    resident_bytes = partial(_resident_bytes, server.process)
    async with (
        aclosing(SoakClient(server.address)) as client,
        aclosing(SoakClient(reference.address)) as reference_client,
    ):
        soak = Soak(client, reference_client, seed, resident_bytes)
        await soak.mix(seconds, lambda done: progress("Soaking", int(done), int(seconds)))
        metrics = await client.metrics()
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


def _checks(found: SoakFindings, overload: Json | None) -> list[Json]:
    """`overload` is None if the server ended before that phase."""
    growth = memory_growth(found.memory)
    refused, recovered = (overload["refused"], overload["recovered"]) if overload else (0, False)
    checks = [
        ("wrong", "Wrong replies", found.counts["wrong"], not found.counts["wrong"]),
        ("5xx", "5xx replies", found.counts["5xx"], not found.counts["5xx"]),
        ("unanswered", "Unanswered", found.counts["unanswered"], not found.counts["unanswered"]),
        ("leaked_pages", "Leaked pages", found.leaked_pages, not found.leaked_pages),
        ("memory_growth", "Memory growth after warm-up", growth, growth < _MAX_GROWTH),
        ("refused", "429s under overload", refused, refused > 0),
        ("recovered", "Recovered from overload", recovered, recovered),
    ]
    return [dict(zip(("name", "title", "value", "passed"), row, strict=True)) for row in checks]


def memory_growth(readings: Sequence[tuple[float, int]]) -> float:
    if not readings:
        return 0.0
    sizes = [size for _, size in readings]
    tenth, warm = max(1, len(sizes) // 10), max(1, round(_WARM_UP_SHARE * len(sizes)))
    return statistics.median(sizes[-tenth:]) / statistics.median(sizes[warm - tenth : warm]) - 1


def _resident_bytes(process: psutil.Process) -> int | None:
    try:
        return process.memory_info().rss or None  # A zombie has none.
    except psutil.Error:
        return None
