"""Each benchmark's flags, in a function whose docstring is its summary in `--help`.

They are kept apart from the benchmarks, and spell out the names of workloads and checks, so that
`--help` imports nothing slow.
"""

import argparse
from argparse import ArgumentParser
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias, get_args

from skipstone.cli.options.common import (
    DEFAULT_MODEL,
    MODEL_HELP,
    add_backend_arguments,
    add_threads_argument,
    positive_float,
    positive_int,
)
from skipstone.cli.options.server import json_object
from skipstone.types import KVCacheDtype, Quantization

_Group: TypeAlias = "argparse._ActionsContainer"

WORKLOADS = ("decode", "prompt-512", "streams-16", "prompt-4096", "decode-4096", "streams-8")
ENGINE_CHECKS = ("rows-8", "shares", "growth-streams", "growth-prompt")
RESOURCE_CHECKS = ("start", "memory", "idle", "health", "logprobs", "growth")
_COMPARED = (*WORKLOADS, *ENGINE_CHECKS, "quality")
_PATH_LIST: dict[str, Any] = {"type": Path, "nargs": "+", "action": "extend"}


def _machine(parser: ArgumentParser) -> None:
    """Measure the rates of memory reads and of multiply-adds."""
    add_threads_argument(parser)
    _add_count(parser, "--rounds", 5, "keep the best of this many")


def _compare(parser: ArgumentParser) -> None:
    """Measure speed and quality against other engines, and draw the chart. This is the default."""
    _add_model(parser)
    parser.add_argument(
        "--workloads",
        type=_workload_rounds,
        metavar="NAME[=ROUNDS],...",
        help=f"what to measure, from {', '.join(_COMPARED)} (default: all that the model's context "
        "holds, but streams-8)",
    )
    _add_count(parser, "--rounds", 3, "trials of each engine at each workload")
    _add_formats(parser, "all but none; q8 alone beside folders or a server")
    add_backend_arguments(parser)
    _add_texts(parser, required=False)

    peers = parser.add_argument_group("peers")
    files = "MODEL as GGUF files or OpenVINO folders, named as in model-Q8_0.gguf or model-int8"
    peers.add_argument("--peer-model", **_PATH_LIST, default=[], metavar="PATH", help=files)
    _add_path(peers, "--llama-cpp", "where llama.cpp's programs are", "FOLDER")
    _add_path(peers, "--ik-llama-cpp", "where ik_llama.cpp's programs are", "FOLDER")
    _add_names(peers, "--flash-attention", ("on", "off"), "how those two run")
    _add_path(peers, "--openvino", "a Python that has openvino-genai", "PYTHON")
    _add_peer_server(peers)

    results = parser.add_argument_group("results")
    keep = "keep the results here, and run only the trials that it lacks"
    _add_path(results, "--output", f"{keep} (default: a new bench-TIME.json)")
    results.add_argument(
        "--again", action="store_true", help="replace what it holds of these engines and workloads"
    )
    results.add_argument(
        "--measure",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="with --no-measure, only draw the tables and the chart of --output",
    )
    _add_path(results, "--plot", "the chart (default: an SVG beside --output)")


def _quality(parser: ArgumentParser) -> None:
    """Measure KL divergence from the float32 model."""
    _add_model(parser)
    _add_formats(parser, "q8, unless folders or peers are given")
    _add_texts(parser, required=True)
    example = "'llama-perplexity --model model.gguf'"
    _add_repeated(parser, "--peer-command", "COMMAND", f"score this, as in {example}")


def _resources(parser: ArgumentParser) -> None:
    """Measure a server's start, memory and idle CPU."""
    _add_engine(parser)
    _add_names(parser, "--checks", RESOURCE_CHECKS, "what to measure")
    _add_count(parser, "--idle-seconds", 60, "how long the idle check waits")
    _add_count(parser, "--requests", 2000, "how many requests the growth check sends")


def _overhead(parser: ArgumentParser) -> None:
    """Measure decoding over HTTP beside decoding in process."""
    _add_engine(parser)
    _add_count(parser, "--rounds", 5, "trials of each at each workload")


def _lora(parser: ArgumentParser) -> None:
    """Measure decoding with several LoRA adapters in a batch beside decoding with none."""
    _add_engine(parser)
    _add_count(parser, "--adapters", 4, "how many random adapters the streams take in turn")
    _add_count(parser, "--rank", 16, "their rank")
    _add_count(parser, "--rounds", 5, "trials of each at each workload")


def _speculation(parser: ArgumentParser) -> None:
    """Measure decoding with and without speculation."""
    _add_engine(parser)
    prompts = "prompts, grouped by their `category`; the long ones also give the group `copy`"
    _add_path(parser, "--prompts", prompts)
    schemas = "records with a JSON `schema`, for the groups `schema` and `schema+values`"
    _add_path(parser, "--schemas", schemas)
    add = parser.add_argument
    add("--groups", type=_split, metavar="NAME,...", help="the groups to measure (default: all)")
    add(
        "--streams",
        type=lambda text: list(dict.fromkeys(map(positive_int, _split(text)))),
        default="1,4,16",
        metavar="N,...",
        help="requests at once (default: %(default)s)",
    )
    _add_count(parser, "--per-row", 4, "prompts for each group and --streams, in whole batches")
    _add_count(parser, "--max-tokens", 128, "the most tokens in a reply")
    add("--temperature", type=float, default=0.0, metavar="T", help="(default: 0, which is greedy)")
    add("--keep-history", action="store_true", help="let lookup see a row's earlier replies")
    _add_repeated(parser, "--speculate", "auto|DRAFTER", "what to compare with off (default: auto)")
    _add_repeated(
        parser, "--peer-command", "COMMAND", "a server to start, with {port} for its port"
    )


def _agent(parser: ArgumentParser) -> None:
    """Replay a coding agent's conversation, with a restart of the server halfway."""
    _add_engine(parser)
    _add_count(parser, "--turns", 20, "replay the first N turns")
    _add_count(parser, "--rounds", 1, "replays on each server")
    sampled = "at lower ones small models repeat themselves, which flatters lookup (default: 1)"
    parser.add_argument("--temperature", type=float, default=1.0, metavar="T", help=sampled)
    _add_repeated(parser, "--speculate", "auto|off|DRAFTER", "how Skipstone runs (default: auto)")
    peer = (
        "a server to start, with {port} for its port and {cache} for a folder that outlives the "
        "restart. With llama.cpp's --slot-save-path, its slot is saved and restored"
    )
    _add_repeated(parser, "--peer-command", "COMMAND", peer)


def _pacing(parser: ArgumentParser) -> None:
    """Measure a stream's gaps during the prefill of a long prompt."""
    _add_engine(parser)
    _add_count(parser, "--rounds", 3, "how often the prompt is sent alone, and beside a stream")


def _schemas(parser: ArgumentParser) -> None:
    """Measure JSON Schema constraints: coverage, validity and speed."""
    _add_engine(parser)
    records = "JSON lines, each with a `schema`, and perhaps an `id` and `tests`"
    parser.add_argument("--schemas", type=Path, required=True, metavar="FILE", help=records)
    parser.add_argument("--only", default="", metavar="PREFIX", help="use the ids that start so")
    _add_count(parser, "--stride", 1, "use every Nth of them")
    _add_count(parser, "--max-tokens", 512, "the most tokens in a reply")
    _add_names(parser, "--checks", ("coverage", "replies", "tools", "speed"), "what to measure")
    _add_peer_server(parser)


def _soak(parser: ArgumentParser) -> None:
    """Mix every feature for a long time; look for wrong replies and leaks."""
    _add_engine(parser)
    _add_count(parser, "--seconds", 1800, "how long the mix runs, before the overload")
    add = parser.add_argument
    add("--speculate", default="auto", metavar="auto|off|DRAFTER", help="as `serve` takes it")
    add("--seed", type=int, default=0, metavar="N", help="chooses the requests (default: 0)")


def _serve(parser: ArgumentParser) -> None:
    """Load any OpenAI-compatible server from a prompt file, and measure its latencies."""
    add = parser.add_argument
    add("url", metavar="URL", help="the server, as in http://127.0.0.1:8000")
    add("--prompts", type=Path, required=True, metavar="FILE", help="JSONL, JSON, CSV or text")
    add("--field", metavar="NAME", help="the key or column that holds the prompt")

    load = parser.add_argument_group("load")
    add = load.add_mutually_exclusive_group().add_argument
    add("--concurrency", type=positive_int, metavar="N", help="requests at once (default: 1)")
    add("--rate", type=positive_float, metavar="R", help="requests a second, at random times")
    add = load.add_argument
    add("--seed", type=int, default=0, metavar="N", help="of those times")
    add("--requests", type=positive_int, metavar="N", help="how many (default: one a prompt)")

    each = parser.add_argument_group("each request")
    add = each.add_argument
    add("--model", metavar="NAME", help="default: the first that the server lists")
    add("--api-key", metavar="KEY", help="default: SKIPSTONE_API_KEY")
    _add_count(each, "--max-tokens", 128, "the most tokens in a reply")
    add("--raw", action="store_true", help="send text as a completion, not a chat")
    add("--extra-body", type=json_object, metavar="JSON", help="more fields for the body")
    add("--timeout", type=positive_float, default=600, metavar="SECONDS", help="default: 600")

    results = parser.add_argument_group("results")
    _add_path(results, "--output", "also save the JSON here")
    _add_path(results, "--plot", "save a .png, .svg or .pdf")


BENCHMARKS: dict[str, Callable[[ArgumentParser], None]] = {
    "machine": _machine,
    "compare": _compare,
    "quality": _quality,
    "resources": _resources,
    "overhead": _overhead,
    "lora": _lora,
    "speculation": _speculation,
    "agent": _agent,
    "pacing": _pacing,
    "schemas": _schemas,
    "soak": _soak,
    "serve": _serve,
}


def _add_model(parser: ArgumentParser) -> None:
    meaning = f"{MODEL_HELP} (default: %(default)s)"
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL, metavar="MODEL", help=meaning)
    add_threads_argument(parser)


def _add_engine(parser: ArgumentParser) -> None:
    """The flags that `BenchSpec.from_args` reads."""
    _add_model(parser)
    meaning = "the weights' format (default: q8, or a quantized model's own)"
    parser.add_argument("--quantization", choices=get_args(Quantization), help=meaning)


def _add_formats(parser: ArgumentParser, default: str) -> None:
    """The flags that `specs_by_format` reads. `default` is only described here."""
    _add_names(parser, "--quantization", get_args(Quantization), "Skipstone's formats", default)
    parser.set_defaults(quantization=None)
    _add_repeated(parser, "--quantized", "MODEL", "a quantized copy of MODEL: a folder or GGUF")
    _add_names(parser, "--kv-cache-dtype", get_args(KVCacheDtype), "each format's caches", "auto")


def _add_texts(parser: ArgumentParser, *, required: bool) -> None:
    """The flags that `quality.open_texts` reads."""
    group = parser.add_argument_group("quality")
    files = "text files to measure KL divergence on, each scored apart"
    group.add_argument("--text", **_PATH_LIST, required=required, metavar="FILE", help=files)
    _add_count(group, "--tokens", 1024, "the most tokens to read of each text")
    _add_count(group, "--context", 512, "tokens in a window, whose second half is scored")
    group.add_argument(
        "--reference",
        choices=("native", "transformers"),
        default="native",
        help="what runs the float32 model: --quantization none, or torch (default: native)",
    )
    original = "the float model, if MODEL is quantized, as a GGUF file is (default: MODEL)"
    group.add_argument("--reference-model", metavar="MODEL", help=original)
    keep = "keep the reference's logits here, and use those that an earlier run kept"
    _add_path(group, "--reference-dir", keep, "FOLDER")


def _add_peer_server(group: _Group) -> None:
    add = group.add_mutually_exclusive_group().add_argument
    add("--peer-url", metavar="URL", help="an OpenAI-compatible server that is running")
    start = "one to start, with {port} for its port; split into words, but not run by a shell"
    add("--peer-command", metavar="COMMAND", help=start)


def _add_count(group: _Group, flag: str, default: int, meaning: str) -> None:
    meaning += f" (default: {default})"
    group.add_argument(flag, type=positive_int, default=default, metavar="N", help=meaning)


def _add_path(group: _Group, flag: str, meaning: str, metavar: str = "FILE") -> None:
    group.add_argument(flag, type=Path, metavar=metavar, help=meaning)


def _add_repeated(group: _Group, flag: str, metavar: str, meaning: str) -> None:
    meaning += "; may be repeated"
    group.add_argument(flag, action="append", default=[], metavar=metavar, help=meaning)


def _add_names(
    group: _Group, flag: str, names: Sequence[str], meaning: str, default: str | None = None
) -> None:
    group.add_argument(
        flag,
        type=lambda text: list(dict.fromkeys(_one_of(names, name) for name in _split(text))),
        default=default or ",".join(names),
        metavar="NAME,...",
        help=f"{meaning}, from {', '.join(names)} (default: {default or 'all'})",
    )


def _split(text: str) -> list[str]:
    """Lists take commas, because a list of separate words would swallow a MODEL after it."""
    return [item.strip() for item in text.split(",")]


def _one_of(names: Sequence[str], name: str) -> str:
    if name not in names:
        raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(names)}")
    return name


def _workload_rounds(text: str) -> dict[str, int | None]:
    items = (item.partition("=") for item in _split(text))
    return {
        _one_of(_COMPARED, name): positive_int(rounds) if equals else None
        for name, equals, rounds in items
    }
