"""What serving over HTTP costs: the same decoding, through a server and in this process."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any

from skipstone.bench.compare.engines import SKIPSTONE, Name, Served, run_in_process
from skipstone.bench.harness import workloads
from skipstone.bench.harness.model import Words
from skipstone.bench.harness.results import BenchError, Report, Subject, new_report, settle, spread
from skipstone.bench.harness.servers import skipstone_command
from skipstone.bench.harness.workloads import Load, Workload
from skipstone.loaded import load_model
from skipstone.types import Progress

_METHOD = (
    "The model is loaded twice: in a server, and in this process, where an event loop reads its "
    "streams. After a warm-up the two take turns, and the one to go first changes every round. A "
    "ratio is taken within each round; figures are medians, with the rounds' range. Speculation is "
    "off. The HTTP client shares the server's cores.",
    *workloads.METHOD,
)
_TARGET = 0.95
_WORKLOADS = (
    Workload("decode", "One stream", Load(1, 16, 65), "decode"),
    Workload("streams-16", "16 streams", Load(16, 8, 49), "decode"),
)


def bench_overhead(subject: Subject, *, rounds: int, progress: Progress) -> Report:
    with ExitStack() as stack:
        model = load_model(
            subject.model,
            quantization=subject.quantization,
            threads=subject.threads,
            speculate="off",
            progress=progress,
        )
        stack.enter_context(closing(model))
        if model.max_model_len < 128:
            raise BenchError("The workloads need a context of 128 tokens. Use another model.")
        words = Words(model.tokenizer)
        server = Served(Name(SKIPSTONE, subject.quantization), skipstone_command(subject), words)
        server.open(stack, progress)

        def over_http(workload: Workload) -> float:
            return server.run(workload.load)["decode"]

        def in_process(workload: Workload) -> float:
            return run_in_process(model, workload.load, words)["decode"]

        rows = [_compare(w, over_http, in_process, rounds, progress) for w in _WORKLOADS]
    return new_report(
        "overhead",
        _METHOD,
        model=subject.model,
        quantization=subject.quantization,
        isa=model.info.isa,
        threads=model.info.threads,
        rounds=rounds,
        target_ratio=_TARGET,
        workloads=rows,
    )


def _compare(
    workload: Workload,
    over_http: Callable[[Workload], float],
    in_process: Callable[[Workload], float],
    rounds: int,
    progress: Progress,
) -> dict[str, Any]:
    rates: dict[Callable[[Workload], float], list[float]] = {over_http: [], in_process: []}
    for index in range(rounds + 1):
        for side in list(rates)[:: -1 if index % 2 else 1]:
            settle()
            rates[side].append(side(workload))
        progress(workload.title, index, rounds)
    served, direct = rates[over_http][1:], rates[in_process][1:]  # The first was the warm-up.
    return {
        "name": workload.name,
        "title": workload.title,
        "http_tokens_per_s": spread(served),
        "in_process_tokens_per_s": spread(direct),
        "ratio": spread([a / b for a, b in zip(served, direct, strict=True)]),
    }
