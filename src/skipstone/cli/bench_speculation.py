"""`skipstone bench speculation`."""

import argparse
from pathlib import Path
from typing import Any

from skipstone.cli.options import positive_int
from skipstone.types import Progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--prompts",
        type=Path,
        metavar="FILE",
        help="prompts, grouped by their `category`; the long ones also give the group `copy`",
    )
    parser.add_argument(
        "--schemas",
        type=Path,
        metavar="FILE",
        help="records with a JSON `schema`, for the groups `schema` and `schema+values`",
    )
    parser.add_argument(
        "--groups",
        type=lambda text: [name.strip() for name in text.split(",")],
        metavar="NAME,...",
        help="the groups to measure (default: all)",
    )
    parser.add_argument(
        "--streams",
        type=lambda text: list(dict.fromkeys(positive_int(n.strip()) for n in text.split(","))),
        default="1,4,16",
        metavar="N,...",
        help="requests at once (default: %(default)s)",
    )
    for flag, default, meaning in (
        ("--per-row", 4, "prompts for each group and number of streams, in whole batches"),
        ("--max-tokens", 128, "the most tokens in a reply"),
    ):
        summary = f"{meaning} (default: {default})"
        parser.add_argument(flag, type=positive_int, default=default, metavar="N", help=summary)
    parser.add_argument(
        "--temperature", type=float, default=0.0, metavar="T", help="(default: 0, which is greedy)"
    )
    parser.add_argument(
        "--keep-history", action="store_true", help="let lookup see a row's earlier replies"
    )
    parser.add_argument(
        "--speculate",
        action="append",
        metavar="auto|DRAFTER",
        help="what to set against `off`; may be repeated (default: auto)",
    )
    parser.add_argument(
        "--peer-command",
        action="append",
        default=[],
        metavar="COMMAND",
        help="a server to start, with {port} for its port; may be repeated",
    )


def measure(args: argparse.Namespace, progress: Progress) -> dict[str, Any]:
    from skipstone.bench.harness.results import BenchError, Subject
    from skipstone.bench.speculation import Settings, bench_speculation, tasks
    from skipstone.datafiles.prompts import read_prompts

    groups: dict[str, list[tasks.Task]] = {}
    if args.prompts:
        prompts = read_prompts(args.prompts)
        groups = tasks.grouped(prompts)
        if passages := tasks.copies(prompts):
            groups.setdefault(tasks.COPY, passages)
    if args.schemas:
        groups |= tasks.schemas(args.schemas)
    if not groups:
        raise BenchError("There is nothing to measure. Give --prompts, --schemas or both.")
    if unknown := [name for name in args.groups or () if name not in groups]:
        raise BenchError(f"There is no group {unknown[0]!r}. Choose from {', '.join(groups)}.")
    settings = Settings(
        speculate=[side for side in dict.fromkeys(args.speculate or ["auto"]) if side != "off"],
        peer_commands=args.peer_command,
        streams=args.streams,
        prompts=args.per_row,
        max_tokens=args.max_tokens,
        temperature=args.temperature,
        keep_history=args.keep_history,
    )
    chosen = {name: groups[name] for name in args.groups or groups}
    subject = Subject(args.model, args.quantization, args.threads)
    return bench_speculation(subject, chosen, settings, progress)
