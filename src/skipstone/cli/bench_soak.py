"""`skipstone bench soak`."""

import argparse
from typing import Any

from skipstone.cli.options import positive_int
from skipstone.types import Progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--seconds",
        type=positive_int,
        default=1800,
        metavar="N",
        help="how long the mix runs, before the overload (default: %(default)s)",
    )
    add("--speculate", default="auto", metavar="auto|off|DRAFTER", help="as `serve` takes it")
    add("--seed", type=int, default=0, metavar="N", help="chooses the requests (default: 0)")


def measure(args: argparse.Namespace, progress: Progress) -> dict[str, Any]:
    from skipstone.bench.harness.results import Subject
    from skipstone.bench.soak.run import bench_soak

    return bench_soak(
        Subject(args.model, args.quantization, args.threads),
        seconds=args.seconds,
        speculate=args.speculate,
        seed=args.seed,
        progress=progress,
    )


def conclude(report: dict[str, Any]) -> None:
    """After the report is printed, so that a failure does not lose it."""
    from skipstone.bench.harness.results import BenchError

    if failed := [check["title"] for check in report["checks"] if not check["passed"]]:
        raise BenchError(
            f"The soak failed these checks: {'; '.join(failed)}. With --json, `examples` has the "
            "first requests at fault."
        )
