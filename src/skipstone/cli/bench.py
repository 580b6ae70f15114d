"""`skipstone bench`."""

import argparse
import json
from pathlib import Path
from typing import Any, get_args

from skipstone.cli import bench_schemas, bench_serve, bench_soak, bench_speculation
from skipstone.cli.options import DEFAULT_MODEL, add_threads_argument, positive_int
from skipstone.cli.terminal import printable
from skipstone.progress import terminal_progress
from skipstone.types import Progress, Quantization

# Spelt out, so that `--help` need not import the benchmarks.
WORKLOADS = ("prompt-512", "prompt-4096", "decode", "streams-16", "decode-4096")
CHECKS = ("start", "memory", "idle", "health", "logprobs", "growth")
_FORMATS = get_args(Quantization)


def add_arguments(parser: argparse.ArgumentParser) -> None:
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
    _add_count(machine, "--rounds", 5, "keep the best of this many")

    compare = benchmark("compare", "Measure speed over HTTP, beside a peer's server if given one.")
    _add_format(compare)
    _add_peer(compare)
    _add_names(compare, "--workloads", WORKLOADS, "what to measure")
    _add_count(compare, "--rounds", 3, "turns that each server has at each workload")

    quality = benchmark("quality", "Measure KL divergence from the float32 model.")
    quality.add_argument(
        "--text",
        type=Path,
        nargs="+",
        action="extend",
        required=True,
        metavar="FILE",
        help="text files, each scored apart",
    )
    _add_names(quality, "--quantization", _FORMATS, "the formats to score", default="q8")
    quality.set_defaults(quantization=None)  # So that folders or peers can be scored alone.
    quality.add_argument(
        "--quantized",
        action="append",
        default=[],
        metavar="FOLDER",
        help="score this folder from `skipstone quantize`; may be repeated",
    )
    quality.add_argument(
        "--reference",
        choices=("native", "transformers"),
        default="native",
        help="what runs the float32 model: --quantization none, or torch (default: native)",
    )
    quality.add_argument(
        "--reference-dir",
        type=Path,
        metavar="FOLDER",
        help="keep the reference's logits here, and use those that an earlier run kept",
    )
    quality.add_argument(
        "--peer-command",
        action="append",
        default=[],
        metavar="COMMAND",
        help="score this, as in 'llama-perplexity --model model.gguf'; may be repeated",
    )
    _add_count(quality, "--tokens", 1024, "the most tokens to read of each text")
    _add_count(quality, "--context", 512, "tokens in a window, whose second half is scored")

    resources = benchmark("resources", "Measure a server's start, memory and idle CPU.")
    _add_format(resources)
    _add_names(resources, "--checks", CHECKS, "what to measure")
    _add_count(resources, "--idle-seconds", 60, "how long the idle check waits")
    _add_count(resources, "--requests", 2000, "how many requests the growth check sends")

    overhead = benchmark("overhead", "Measure decoding over HTTP beside decoding in process.")
    _add_format(overhead)
    _add_count(overhead, "--rounds", 5, "turns that each side has at each workload")

    speculation = benchmark("speculation", "Measure decoding with speculation beside without.")
    _add_format(speculation)
    bench_speculation.add_arguments(speculation)

    pacing = benchmark("pacing", "Measure a stream's gaps while the server reads a long prompt.")
    _add_format(pacing)
    _add_count(pacing, "--rounds", 3, "how often the prompt is read alone, and beside a stream")

    schemas = benchmark("schemas", "Measure JSON Schema constraints: coverage, validity and speed.")
    bench_schemas.add_arguments(schemas)
    _add_format(schemas)
    _add_peer(schemas)
    _add_names(schemas, "--checks", bench_schemas.CHECKS, "what to measure")

    soak = benchmark("soak", "Mix every feature for a long time; look for wrong replies and leaks.")
    _add_format(soak)
    bench_soak.add_arguments(soak)

    summary = "Load any OpenAI-compatible server from a prompt file, and measure its latencies."
    bench_serve.add_arguments(benchmarks.add_parser("serve", help=summary, description=summary))


def _add_peer(parser: argparse.ArgumentParser) -> None:
    peer = parser.add_mutually_exclusive_group()
    peer.add_argument("--peer-url", metavar="URL", help="an OpenAI-compatible server that runs")
    peer.add_argument(
        "--peer-command",
        metavar="COMMAND",
        help="one to start, with {port} for its port; split into words, but not run by a shell",
    )


def _add_format(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--quantization", choices=_FORMATS, default="q8", help="the weights' format (default: q8)"
    )


def _add_count(parser: argparse.ArgumentParser, flag: str, default: int, meaning: str) -> None:
    summary = f"{meaning} (default: {default})"
    parser.add_argument(flag, type=positive_int, default=default, metavar="N", help=summary)


def _add_names(
    parser: argparse.ArgumentParser,
    flag: str,
    names: tuple[str, ...],
    meaning: str,
    default: str | None = None,
) -> None:
    # Commas, because a list of separate words would swallow a MODEL that follows it.
    def parse(text: str) -> list[str]:
        chosen = [name.strip() for name in text.split(",")]
        for name in chosen:
            if name not in names:
                raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(names)}")
        return list(dict.fromkeys(chosen))

    parser.add_argument(
        flag,
        type=parse,
        default=default or ",".join(names),
        metavar="NAME,...",
        help=f"{meaning}, from {', '.join(names)} (default: {default or 'all'})",
    )


def run(args: argparse.Namespace) -> None:
    with terminal_progress() as progress:
        report = _measure(args, progress)
    if args.json:
        print(json.dumps(report, indent=2, allow_nan=False))
    else:
        from skipstone.bench.tables import print_report

        print_report(report, printable)
    if args.benchmark == "serve":
        bench_serve.conclude(args, report)
    if args.benchmark == "soak":
        bench_soak.conclude(report)


def _measure(args: argparse.Namespace, progress: Progress) -> dict[str, Any]:
    from skipstone.bench.report import Subject

    if args.benchmark == "serve":
        return bench_serve.measure(args, progress)
    if args.benchmark == "soak":
        return bench_soak.measure(args, progress)
    if args.benchmark == "speculation":
        return bench_speculation.measure(args, progress)
    if args.benchmark == "schemas":
        return bench_schemas.measure(args, progress)
    if args.benchmark == "machine":
        from skipstone.bench.limits import bench_machine

        return bench_machine(args.threads, args.rounds)
    if args.benchmark == "quality":
        from skipstone.bench.quality import Exam, bench_quality

        formats = args.quantization or ([] if args.quantized or args.peer_command else ["q8"])
        subjects = [Subject(args.model, name, args.threads) for name in formats]
        subjects += [Subject(folder, threads=args.threads) for folder in args.quantized]
        exam = Exam(args.text, args.tokens, args.context, args.reference, args.reference_dir)
        model = Subject(args.model, threads=args.threads)
        return bench_quality(model, exam, subjects, args.peer_command, progress)
    subject = Subject(args.model, args.quantization, args.threads)
    if args.benchmark == "overhead":
        from skipstone.bench.overhead import bench_overhead

        return bench_overhead(subject, rounds=args.rounds, progress=progress)
    if args.benchmark == "pacing":
        from skipstone.bench.pacing import bench_pacing

        return bench_pacing(subject, rounds=args.rounds, progress=progress)
    if args.benchmark == "compare":
        from skipstone.bench import compare, workloads

        return compare.bench_compare(
            subject,
            [workload for workload in workloads.WORKLOADS if workload.name in args.workloads],
            rounds=args.rounds,
            peer_url=args.peer_url,
            peer_command=args.peer_command,
            progress=progress,
        )
    from skipstone.bench.resources import bench_resources

    return bench_resources(
        subject, args.checks, idle_s=args.idle_seconds, requests=args.requests, progress=progress
    )
