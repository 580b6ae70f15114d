"""`skipstone bench compare`, which is also what a bare `skipstone bench` runs."""

import argparse
import sys
import time
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from skipstone.cli.bench import flags as bench_options
from skipstone.cli.options import add_backend_arguments, positive_int
from skipstone.cli.terminal import printable
from skipstone.load_options import LoadOptions
from skipstone.types import Progress, Quantization

if TYPE_CHECKING:
    from skipstone.bench.compare.engines import Side
    from skipstone.bench.harness.model import Words

# Spelt out, so that `--help` need not import the benchmarks.
WORKLOADS = ("decode", "prompt-512", "streams-16", "prompt-4096", "decode-4096", "streams-8")
CHECKS = ("rows-8", "shares", "growth-streams", "growth-prompt")
_NAMES = (*WORKLOADS, *CHECKS, "quality")
_ON_REQUEST = ("streams-8",)


def _workloads(text: str) -> dict[str, int | None]:
    chosen = {}
    for item in text.split(","):
        name, equals, rounds = item.strip().partition("=")
        if name not in _NAMES:
            raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(_NAMES)}")
        chosen[name] = positive_int(rounds) if equals else None
    return chosen


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--workloads",
        type=_workloads,
        metavar="NAME[=ROUNDS],...",
        help=f"what to measure, from {', '.join(_NAMES)} (default: all that the model's context "
        "holds, but streams-8)",
    )
    bench_options.add_count(parser, "--rounds", 3, "turns that each side has at each workload")
    bench_options.add_formats(parser, "all but none; q8 alone beside folders or a server")
    add_backend_arguments(parser)
    bench_options.add_exam(parser, required=False)

    peers = parser.add_argument_group("peers")
    add = peers.add_argument
    add(
        "--peer-model",
        type=Path,
        nargs="+",
        action="extend",
        default=[],
        metavar="PATH",
        help="MODEL as GGUF files or OpenVINO folders, named as in model-Q8_0.gguf or model-int8",
    )
    add("--llama-cpp", type=Path, metavar="FOLDER", help="where llama.cpp's programs are")
    add("--ik-llama-cpp", type=Path, metavar="FOLDER", help="where ik_llama.cpp's programs are")
    add("--openvino", type=Path, metavar="PYTHON", help="a Python that has openvino-genai")
    bench_options.add_names(peers, "--flash-attention", ("on", "off"), "how those two run")
    bench_options.add_peer(peers)

    add = parser.add_argument_group("results").add_argument
    add(
        "--output",
        type=Path,
        metavar="FILE",
        help="keep the results here, and take only the turns that it lacks (default: a new "
        "bench-TIME.json)",
    )
    add("--again", action="store_true", help="replace what it holds of these sides and workloads")
    add(
        "--measure",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="with --no-measure, only draw the tables and the chart of --output",
    )
    add("--plot", type=Path, metavar="FILE", help="the chart (default: an SVG beside --output)")


def measure(args: argparse.Namespace, progress: Progress) -> dict[str, Any]:
    from skipstone.backends.cpu.runtime import open_runtime
    from skipstone.backends.registry import check_config, choose_backend
    from skipstone.bench import compare
    from skipstone.bench.compare.results import Results
    from skipstone.bench.harness.model import Words, context_of
    from skipstone.bench.harness.results import BenchError, Subject, new_report
    from skipstone.bench.plot import check_plot
    from skipstone.bench.texts import read_text
    from skipstone.checkpoint.hub import resolve_model
    from skipstone.checkpoint.reader import Checkpoint
    from skipstone.text.tokenizer import Tokenizer

    if args.plot:
        check_plot(args.plot)
    if not args.measure:
        if args.output is None:
            raise BenchError("--no-measure draws earlier results. Name their file with --output.")
        return Results.read(args.output).report
    if args.workloads and "quality" in args.workloads and not args.text:
        raise BenchError("Quality is measured on texts. Name them with --text.")

    runtime = open_runtime(args.threads)
    fresh = new_report("compare", compare.METHOD, isa=runtime.isa, threads=runtime.threads)
    del runtime
    chosen = {name: getattr(args, name) for name in ("backend", "device", "trust_remote_code")}
    options = LoadOptions(**chosen, threads=args.threads)
    checkpoint = Checkpoint(
        resolve_model(args.model, progress, partial(check_config, options=options))
    )
    config, torch = checkpoint.config, None
    if choose_backend(config, options).backend == "torch":
        formats = {*(args.quantization or ()), *args.kv_cache_dtype} - {"none", "auto"}
        if formats or args.quantized or args.text:
            raise BenchError(
                "Formats and their quality are the native back end's, and this model would run on "
                "PyTorch. Leave out --quantization, --quantized, --kv-cache-dtype and --text."
            )
        torch = options
    # Where config.json does not say, the server refuses a workload that is too long.
    named = config.get("max_position_embeddings") or config.get("n_positions") or sys.maxsize
    rounds = _rounds(args, named if torch else context_of(checkpoint))
    words = Words(Tokenizer.load(checkpoint.folder))
    sides = list(_sides(args, words, fresh["threads"], torch, progress))
    exam = bench_options.exam(args) if args.text and "quality" in rounds else None
    for file in args.text if exam else ():  # Now, and not after an hour of timing.
        read_text(file, 1024)
    args.output = args.output or Path(time.strftime("bench-%Y%m%d-%H%M%S.json"))
    results = Results.continued(args.output, fresh)
    model = Subject(args.model, threads=args.threads)
    run = compare.Comparison(model, sides, results, progress, args.again, not args.peer_url)
    run.measure(rounds, exam)
    return results.report


def conclude(args: argparse.Namespace, report: dict[str, Any]) -> None:
    from skipstone.bench.compare.chart import chart_points, draw_chart

    def say(news: str) -> None:
        print(printable(news), file=sys.stderr)

    say(f"The results are in {args.output}.")
    if not args.plot and not chart_points(report):
        say("For the chart, run the workload `decode` and give --text.")
    elif not find_spec("matplotlib"):
        say("The chart needs matplotlib. In Skipstone's folder: pip install '.[plot]'")
    else:
        file = args.plot or args.output.with_name(f"{args.output.name.removesuffix('.json')}.svg")
        draw_chart(report, file)
        say(f"The chart is in {file}.")


def _rounds(args: argparse.Namespace, context: int) -> dict[str, int]:
    from skipstone.bench.compare import checks as steps
    from skipstone.bench.harness import workloads
    from skipstone.bench.harness.results import BenchError

    needs = {each.name: each.load.context for each in workloads.WORKLOADS}
    needs |= {check.name: check.context for check in steps.CHECKS}
    fitting = [name for name in _NAMES if needs.get(name, 0) <= context]
    chosen = args.workloads or {name: None for name in fitting if name not in _ON_REQUEST}
    for name in chosen:
        if name not in fitting:
            raise BenchError(
                f"The workload {name} needs a context of {needs[name]} tokens, and the model has "
                f"{context}. Pick others with --workloads."
            )
    return {name: rounds or args.rounds for name, rounds in chosen.items()}


def _sides(
    args: argparse.Namespace,
    words: "Words",
    threads: int,
    torch: LoadOptions | None,
    progress: Progress,
) -> Iterator["Side"]:
    from skipstone.bench.compare.engines import Name, Own, Served, on_torch
    from skipstone.bench.compare.peers import peer_sides
    from skipstone.bench.harness.model import find_model
    from skipstone.bench.harness.servers import Address, split_server_command

    served = args.peer_url is not None or args.peer_command is not None
    every = [name for name in get_args(Quantization) if name != "none"]
    usual: list[Quantization] = ["q8"] if served or args.quantized else every
    if torch:
        yield on_torch(args.model, torch, words)
    else:
        for label, subject in bench_options.subjects(args, usual).items():
            find_model(subject.model, progress)
            yield Own(label, subject, words, served=served)
    if args.peer_url is not None:
        address = Address.from_url("The peer", args.peer_url)
        yield Served(Name(f"{address.host}:{address.port}", ""), address, words)
    elif served:
        command = split_server_command(args.peer_command)
        yield Served(Name(Path(command[0]).name, "", " ".join(command[1:])), command, words)
    yield from peer_sides(
        args.peer_model,
        llama_cpp=args.llama_cpp,
        ik_llama_cpp=args.ik_llama_cpp,
        openvino=args.openvino,
        flash_attention=args.flash_attention,
        threads=threads,
    )
