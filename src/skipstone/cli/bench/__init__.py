"""`skipstone bench`. Benchmark NAME has its flags in `flags`, and is `skipstone.bench.NAME`."""

import argparse
import json
from collections.abc import Sequence
from difflib import get_close_matches
from importlib import import_module
from pathlib import Path
from typing import Any

from skipstone.cli.bench.flags import BENCHMARKS
from skipstone.cli.terminal import printable
from skipstone.progress import terminal_progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    benchmarks = parser.add_subparsers(dest="benchmark", metavar="BENCHMARK", required=True)
    for name, add_flags in BENCHMARKS.items():
        command = benchmarks.add_parser(name, help=add_flags.__doc__, description=add_flags.__doc__)
        command.add_argument("--json", action="store_true", help="print JSON, not a table")
        add_flags(command)


def with_default(arguments: Sequence[str]) -> list[str]:
    """A bare `bench [MODEL]` is `bench compare`. A benchmark's name with a typo is not a model."""
    first = arguments[0] if arguments else ""
    named = first in (*BENCHMARKS, "-h", "--help")
    typo = not Path(first).exists() and get_close_matches(first, BENCHMARKS, cutoff=0.75)
    return list(arguments) if named or typo else ["compare", *arguments]


def run(args: argparse.Namespace) -> None:
    benchmark = import_module(f"skipstone.bench.{args.benchmark}")
    with terminal_progress() as progress:
        report = benchmark.measure(args, progress)
    if args.json:
        print(json.dumps(report, indent=2, allow_nan=False))
    else:
        print_tables(report)
    if finish := getattr(benchmark, "finish", None):
        finish(args, report)


def print_tables(report: dict[str, Any]) -> None:
    from skipstone.bench.harness.tables import print_report

    print_report(report, import_module(f"skipstone.bench.{report['benchmark']}").draw, printable)
