"""`skipstone bench`."""

import argparse
import json
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from skipstone.cli import bench_compare, bench_schemas, bench_serve, bench_soak, bench_speculation
from skipstone.cli.bench.flags import (
    add_count,
    add_exam,
    add_format,
    add_formats,
    add_names,
    add_peer,
    exam,
    subjects,
)
from skipstone.cli.options import DEFAULT_MODEL, add_threads_argument
from skipstone.cli.terminal import printable
from skipstone.progress import terminal_progress
from skipstone.types import Progress

# Spelt out, so that `--help` need not import the benchmarks.
CHECKS = ("start", "memory", "idle", "health", "logprobs", "growth")


def add_arguments(parser: argparse.ArgumentParser) -> list[str]:
    """Gives the benchmarks' names."""
    benchmarks = parser.add_subparsers(dest="benchmark", metavar="BENCHMARK", required=True)

    def benchmark(name: str, summary: str) -> argparse.ArgumentParser:
        command = benchmarks.add_parser(name, help=summary, description=summary)
        command.add_argument("--json", action="store_true", help="print JSON, not a table")
        add_threads_argument(command)
        if name != "machine":
            command.add_argument(
                "model",
                nargs="?",
                default=DEFAULT_MODEL,
                metavar="MODEL",
                help="a name on the Hugging Face Hub, or a folder (default: %(default)s)",
            )
        return command

    machine = benchmark("machine", "Measure the rates of memory reads and of multiply-adds.")
    add_count(machine, "--rounds", 5, "keep the best of this many")

    summary = "Measure speed and quality beside peers, and draw the chart. This is the default."
    bench_compare.add_arguments(benchmark("compare", summary))

    quality = benchmark("quality", "Measure KL divergence from the float32 model.")
    add_formats(quality, "q8, unless folders or peers are given")
    add_exam(quality, required=True)
    quality.add_argument(
        "--peer-command",
        action="append",
        default=[],
        metavar="COMMAND",
        help="score this, as in 'llama-perplexity --model model.gguf'; may be repeated",
    )

    resources = benchmark("resources", "Measure a server's start, memory and idle CPU.")
    add_format(resources)
    add_names(resources, "--checks", CHECKS, "what to measure")
    add_count(resources, "--idle-seconds", 60, "how long the idle check waits")
    add_count(resources, "--requests", 2000, "how many requests the growth check sends")

    overhead = benchmark("overhead", "Measure decoding over HTTP beside decoding in process.")
    add_format(overhead)
    add_count(overhead, "--rounds", 5, "turns that each side has at each workload")

    speculation = benchmark("speculation", "Measure decoding with speculation beside without.")
    add_format(speculation)
    bench_speculation.add_arguments(speculation)

    pacing = benchmark("pacing", "Measure a stream's gaps while the server reads a long prompt.")
    add_format(pacing)
    add_count(pacing, "--rounds", 3, "how often the prompt is read alone, and beside a stream")

    schemas = benchmark("schemas", "Measure JSON Schema constraints: coverage, validity and speed.")
    bench_schemas.add_arguments(schemas)
    add_format(schemas)
    add_peer(schemas)
    add_names(schemas, "--checks", bench_schemas.CHECKS, "what to measure")

    soak = benchmark("soak", "Mix every feature for a long time; look for wrong replies and leaks.")
    add_format(soak)
    bench_soak.add_arguments(soak)

    summary = "Load any OpenAI-compatible server from a prompt file, and measure its latencies."
    bench_serve.add_arguments(benchmarks.add_parser("serve", help=summary, description=summary))
    return list(benchmarks.choices)


def with_default(arguments: Sequence[str]) -> list[str]:
    """A bare `bench [MODEL]` is `bench compare`. A benchmark's name with a typo is not a model."""
    first = arguments[0] if arguments else ""
    names = add_arguments(argparse.ArgumentParser())
    named = first in (*names, "-h", "--help")
    typo = not Path(first).exists() and get_close_matches(first, names, cutoff=0.75)
    return list(arguments) if named or typo else ["compare", *arguments]


def run(args: argparse.Namespace) -> None:
    with terminal_progress() as progress:
        report = _measure(args, progress)
    if args.json:
        print(json.dumps(report, indent=2, allow_nan=False))
    else:
        from skipstone.bench.harness.tables import print_report

        print_report(report, printable)
    if args.benchmark == "serve":
        bench_serve.conclude(args, report)
    elif args.benchmark == "compare":
        bench_compare.conclude(args, report)
    if args.benchmark == "soak":
        bench_soak.conclude(report)


def _measure(args: argparse.Namespace, progress: Progress) -> dict[str, Any]:
    from skipstone.bench.harness.results import Subject

    if args.benchmark == "serve":
        return bench_serve.measure(args, progress)
    if args.benchmark == "soak":
        return bench_soak.measure(args, progress)
    if args.benchmark == "compare":
        return bench_compare.measure(args, progress)
    if args.benchmark == "speculation":
        return bench_speculation.measure(args, progress)
    if args.benchmark == "schemas":
        return bench_schemas.measure(args, progress)
    if args.benchmark == "machine":
        from skipstone.bench.machine import bench_machine

        return bench_machine(args.threads, args.rounds)
    if args.benchmark == "quality":
        from skipstone.bench.quality import bench_quality

        chosen = subjects(args, [] if args.quantized or args.peer_command else ["q8"])
        model = Subject(args.model, threads=args.threads)
        return bench_quality(model, exam(args), chosen, args.peer_command, progress)
    subject = Subject(args.model, args.quantization, args.threads)
    if args.benchmark == "overhead":
        from skipstone.bench.overhead import bench_overhead

        return bench_overhead(subject, rounds=args.rounds, progress=progress)
    if args.benchmark == "pacing":
        from skipstone.bench.pacing import bench_pacing

        return bench_pacing(subject, rounds=args.rounds, progress=progress)
    from skipstone.bench.resources import bench_resources

    return bench_resources(
        subject, args.checks, idle_s=args.idle_seconds, requests=args.requests, progress=progress
    )
