"""The soak test: every feature at once, for long enough to show wrong replies and leaks."""

import asyncio
import statistics
import tempfile
from argparse import Namespace
from collections.abc import Sequence
from contextlib import ExitStack, aclosing
from functools import partial
from pathlib import Path

from skipstone.bench.harness.adapters import write_random_adapter
from skipstone.bench.harness.model import BenchSpec, PackedModel, find_model
from skipstone.bench.harness.results import BenchError, Report, new_report
from skipstone.bench.harness.servers import ServerProcess
from skipstone.bench.harness.tables import Drawing, new_table
from skipstone.bench.soak.client import SoakClient
from skipstone.bench.soak.phases import MAX_QUEUE, MAX_SEQUENCES, Soak
from skipstone.bench.soak.requests import ADAPTERS, Json, all_features
from skipstone.graph.plan import make_plan
from skipstone.models.architectures import build_graph
from skipstone.types import Progress

_KV_TOKENS = 1024
_DISK_BYTES = 200_000_000  # So few that files are evicted.
_MAX_GROWTH = 0.05
# The drafter's tables, of up to 32 MB a model, fill over thousands of replies.
_WARM_UP_SHARE = 0.5
_OVERLOAD_S = 30
_ENGINE_COUNTS = (
    *("num_preemptions", "prefix_cache_hits", "spec_decode_num_accepted_tokens"),
    "prefix_cache_disk_restored_tokens",
)
_METHOD = (
    f"The server has a KV cache of {_KV_TOKENS:,} tokens, a batch of {MAX_SEQUENCES} and a queue "
    f"of {MAX_QUEUE}. A second server, without the prefix cache, speculation or fast-forward, "
    "answers each new request alone. Replies must equal its own in every token, log-probability "
    "and hidden state.",
    "Clients come in waves, and after each the idle server's pages and resident memory are read. "
    "Growth compares the last tenth of those readings with the tenth that ends the warm-up, which "
    "is half of the run. It leaves out the caches of images, which have limits of their own and "
    "take longer than that to fill. After a tenth of the run, the server is killed under load, "
    "and started again on the same prefix cache folder.",
    "Then requests arrive at ten times the rate that a full batch serves. The server has recovered "
    "if it next answers one that needs its whole queue.",
)


def measure(args: Namespace, progress: Progress) -> Report:
    model = PackedModel(BenchSpec.from_args(args), progress)
    context = min(_KV_TOKENS, model.info.max_model_len)
    plan = make_plan(build_graph(find_model(args.model, progress).config))
    beside = [each for each in (args.embedder, args.vision_model) if each not in (None, args.model)]
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="skipstone-soak-")))
        options = ["--kv-cache-tokens", _KV_TOKENS, "--max-model-len", context, "--lora-modules"]
        for seed, name in enumerate(ADAPTERS):
            options.append(f"{name}={write_random_adapter(folder / name, plan, 8, seed)}")
        options += ["--max-num-seqs", MAX_SEQUENCES, "--max-queue", MAX_QUEUE]

        def serve(name: str, *own: object) -> ServerProcess:
            own += ("--hidden-states-dir", folder / name, "--log-level", "warning")
            server = model.spec.serve(*options, *own, label=f"The {name}", beside=beside)
            return stack.enter_context(server)

        disk = "--prefix-cache-dir", folder / "prefixes", "--prefix-cache-dir-size", _DISK_BYTES
        server = SoakClient(partial(serve, "server", "--speculate", args.speculate, *disk))
        reference = SoakClient(partial(serve, "reference", "--no-enable-prefix-caching"))
        results = asyncio.run(_soak(server, reference, args, progress))
    return new_report("soak", _METHOD, **model.facts, seed=args.seed, **results)


def draw(report: Report) -> Drawing:
    replies = report["replies"]
    yield (
        f"In {report['seconds']:,.0f} s: {sum(replies.values()):,} replies compared, "
        f"{report['hang_ups']:,} hang-ups and {report['bad_requests']:,} bad requests"
    )
    yield ", ".join(f"{feature} {count:,}" for feature, count in replies.items())
    yield (
        "Since it was killed: {num_preemptions:,} preemptions, {prefix_cache_hits:,} cached "
        "tokens, {prefix_cache_disk_restored_tokens:,} read from the disk, and "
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
    server: SoakClient, reference: SoakClient, args: Namespace, progress: Progress
) -> Json:
    async with aclosing(server), aclosing(reference):
        soak = Soak(server, reference, all_features(args.embedder, args.vision_model), args.seed)
        await soak.mix(args.seconds, progress)
        metrics, alive = await server.metrics(), server.resident_bytes()
        overload = await soak.overload(min(_OVERLOAD_S, args.seconds / 4)) if alive else None
    return {
        "seconds": soak.memory[-1][0] if soak.memory else 0,
        "replies": {feature: soak.compared[feature] for feature in soak.features},
        **{
            name: soak.counts[name]
            for name in ("cases", "streams", "hang_ups", "bad_requests", "kills")
        },
        "engine": {name: int(metrics.get(f"{name}_total", 0)) for name in _ENGINE_COUNTS},
        "memory": soak.memory,
        "image_caches": soak.image_caches,
        "overload": overload,
        "checks": _checks(soak, overload),
        "examples": soak.examples,
    }


def _checks(soak: Soak, overload: Json | None) -> list[Json]:
    """`overload` is None if the server ended before that phase."""
    readings = zip(soak.memory, soak.image_caches, strict=True)
    counts, growth = (
        soak.counts,
        memory_growth([(at, size - cached) for (at, size), cached in readings]),
    )
    refused, recovered = (overload["refused"], overload["recovered"]) if overload else (0, False)
    checks = [
        ("wrong", "Wrong replies", counts["wrong"], not counts["wrong"]),
        ("5xx", "5xx replies", counts["5xx"], not counts["5xx"]),
        ("unanswered", "Unanswered", counts["unanswered"], not counts["unanswered"]),
        ("leaked_pages", "Leaked pages", counts["leaked_pages"], not counts["leaked_pages"]),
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
