"""`skipstone bench serve`."""

import argparse
import json
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from skipstone.cli.options import positive_int
from skipstone.cli.serve_options import json_object
from skipstone.errors import ConfigError
from skipstone.types import Progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", metavar="URL", help="the server, as in http://127.0.0.1:8000")
    parser.add_argument(
        "--prompts", type=Path, required=True, metavar="FILE", help="JSONL, JSON, CSV or text"
    )
    parser.add_argument("--field", metavar="NAME", help="the key or column that holds the prompt")

    load = parser.add_argument_group("load")
    pace = load.add_mutually_exclusive_group()
    pace.add_argument(
        "--concurrency", type=positive_int, metavar="N", help="requests at once (default: 1)"
    )
    pace.add_argument(
        "--rate", type=_positive, metavar="R", help="requests a second, at random times"
    )
    load.add_argument("--seed", type=int, default=0, metavar="N", help="of those times")
    load.add_argument(
        "--requests", type=positive_int, metavar="N", help="how many (default: one a prompt)"
    )

    each = parser.add_argument_group("each request")
    each.add_argument("--model", metavar="NAME", help="default: the first that the server lists")
    each.add_argument("--api-key", metavar="KEY", help="default: SKIPSTONE_API_KEY")
    each.add_argument(
        "--max-tokens", type=positive_int, default=128, metavar="N", help="default: 128"
    )
    each.add_argument("--raw", action="store_true", help="send text as a completion, not a chat")
    each.add_argument(
        "--extra-body", type=json_object, metavar="JSON", help="more fields for the body"
    )
    each.add_argument(
        "--timeout", type=_positive, default=600, metavar="SECONDS", help="default: 600"
    )

    results = parser.add_argument_group("results")
    results.add_argument("--json", action="store_true", help="print JSON, not a table")
    results.add_argument("--output", type=Path, metavar="FILE", help="also save the JSON here")
    results.add_argument("--plot", type=Path, metavar="FILE", help="save a .png, .svg or .pdf")


def measure(args: argparse.Namespace, progress: Progress) -> dict[str, Any]:
    from skipstone.bench.plot import check_plot
    from skipstone.bench.serve import Plan, bench_serve
    from skipstone.bench.traffic import Pace

    if args.plot:
        check_plot(args.plot)
    for file in filter(None, (args.output, args.plot)):
        if file.is_dir() or not os.access(file if file.exists() else file.parent, os.W_OK):
            raise ConfigError(
                f"Cannot write {file}. Name a file in a folder that you can write to."
            )
        if file.resolve() == args.prompts.resolve():
            raise ConfigError(f"{file} is the prompt file. Save the results under another name.")
    plan = Plan(
        url=args.url,
        prompts=args.prompts,
        field=args.field,
        model=args.model,
        requests=args.requests,
        max_tokens=args.max_tokens,
        raw=args.raw,
        extra_body=args.extra_body,
        timeout_s=args.timeout,
    )
    pace = Pace(None if args.rate else args.concurrency or 1, args.rate, args.seed)
    return bench_serve(plan, pace, args.api_key or os.environ.get("SKIPSTONE_API_KEY"), progress)


def conclude(args: argparse.Namespace, report: dict[str, Any]) -> None:
    """After the report is printed, so that a failure here does not lose it."""
    from skipstone.bench.harness.results import BenchError
    from skipstone.bench.plot import plot_serve

    text = json.dumps(report, indent=2, allow_nan=False) + "\n"
    _save(args.output, lambda file: file.write_text(text))
    _save(args.plot, lambda file: plot_serve(report, file))
    if report["failed"]:
        raise BenchError(f"{report['failed']:,} of {report['requests']:,} requests failed.")


def _save(file: Path | None, write: Callable[[Path], object]) -> None:
    try:
        if file is not None:
            write(file)
    except OSError as error:
        raise ConfigError(f"Cannot write {file}: {error.strerror}. Choose another.") from error


def _positive(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
