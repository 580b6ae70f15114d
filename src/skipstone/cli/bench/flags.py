"""The arguments that several benchmarks share, and what they turn into."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from skipstone.cli.options import positive_int
from skipstone.types import KVCacheDtype, Quantization

if TYPE_CHECKING:
    from skipstone.bench.harness.results import Subject
    from skipstone.bench.quality import Exam

_FORMATS = get_args(Quantization)


def add_peer(parser: "argparse._ActionsContainer") -> None:
    peer = parser.add_mutually_exclusive_group()
    peer.add_argument("--peer-url", metavar="URL", help="an OpenAI-compatible server that runs")
    peer.add_argument(
        "--peer-command",
        metavar="COMMAND",
        help="one to start, with {port} for its port; split into words, but not run by a shell",
    )


def add_format(parser: "argparse._ActionsContainer") -> None:
    parser.add_argument(
        "--quantization", choices=_FORMATS, default="q8", help="the weights' format (default: q8)"
    )


def add_count(parser: "argparse._ActionsContainer", flag: str, default: int, meaning: str) -> None:
    summary = f"{meaning} (default: {default})"
    parser.add_argument(flag, type=positive_int, default=default, metavar="N", help=summary)


def add_names(
    parser: "argparse._ActionsContainer",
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


def add_formats(parser: argparse.ArgumentParser, usual: str) -> None:
    add_names(parser, "--quantization", _FORMATS, "Skipstone's formats", default=usual)
    parser.set_defaults(quantization=None)
    parser.add_argument(
        "--quantized",
        action="append",
        default=[],
        metavar="FOLDER",
        help="a folder that `skipstone quantize` made of MODEL; may be repeated",
    )
    dtypes = get_args(KVCacheDtype)
    add_names(parser, "--kv-cache-dtype", dtypes, "each format's KV caches", default="auto")


def subjects(args: argparse.Namespace, usual: Sequence[Quantization]) -> dict[str, "Subject"]:
    """What `add_formats` asks for, by name."""
    from skipstone.bench.harness.results import BenchError, Subject
    from skipstone.checkpoint.quantized import Manifest

    formats: Sequence[Quantization] = args.quantization or usual
    chosen: dict[str, Subject] = {name: Subject(args.model, name, args.threads) for name in formats}
    for folder in args.quantized:
        if (name := Path(folder).resolve().name) in chosen:
            raise BenchError(f"Two formats would be called {name}. Rename {folder}.")
        chosen[name] = Subject(folder, Manifest(Path(folder)).quantization, args.threads)
    return {
        name if dtype == "auto" else f"{name} ({dtype} cache)": replace(each, kv_cache_dtype=dtype)
        for name, each in chosen.items()
        for dtype in args.kv_cache_dtype
    }


def add_exam(parser: argparse.ArgumentParser, *, required: bool) -> None:
    group = parser.add_argument_group("quality")
    group.add_argument(
        "--text",
        type=Path,
        nargs="+",
        action="extend",
        required=required,
        metavar="FILE",
        help="text files to measure KL divergence on, each scored apart",
    )
    add_count(group, "--tokens", 1024, "the most tokens to read of each text")
    add_count(group, "--context", 512, "tokens in a window, whose second half is scored")
    group.add_argument(
        "--reference",
        choices=("native", "transformers"),
        default="native",
        help="what runs the float32 model: --quantization none, or torch (default: native)",
    )
    group.add_argument(
        "--reference-dir",
        type=Path,
        metavar="FOLDER",
        help="keep the reference's logits here, and use those that an earlier run kept",
    )


def exam(args: argparse.Namespace) -> "Exam":
    from skipstone.bench.quality import Exam

    return Exam(args.text, args.tokens, args.context, args.reference, args.reference_dir)
