"""`skipstone bench schemas`."""

import argparse
from pathlib import Path
from typing import Any

from skipstone.cli.options import positive_int
from skipstone.types import Progress

CHECKS = ("coverage", "replies", "speed")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--schemas",
        type=Path,
        required=True,
        metavar="FILE",
        help="JSON lines, each with a `schema`, and perhaps an `id` and `tests`",
    )
    parser.add_argument("--only", default="", metavar="PREFIX", help="use the ids that start so")
    parser.add_argument(
        "--stride", type=positive_int, default=1, metavar="N", help="use every Nth of them"
    )
    parser.add_argument(
        "--max-tokens", type=positive_int, default=512, metavar="N", help="a reply's (default: 512)"
    )


def measure(args: argparse.Namespace, progress: Progress) -> dict[str, Any]:
    from skipstone.bench.harness.results import Subject
    from skipstone.bench.schemas import bench_schemas
    from skipstone.bench.schemas.cases import read_cases

    return bench_schemas(
        Subject(args.model, args.quantization, args.threads),
        read_cases(args.schemas, args.only)[:: args.stride],
        args.checks,
        max_tokens=args.max_tokens,
        peer_url=args.peer_url,
        peer_command=args.peer_command,
        progress=progress,
    )
