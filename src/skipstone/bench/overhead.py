"""What serving over HTTP costs: the same decoding, through a server and in this process."""

import asyncio
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any

from skipstone.bench import workloads
from skipstone.bench.model import Words
from skipstone.bench.report import BenchError, Report, Subject, new_report, spread
from skipstone.bench.servers import run_server, skipstone_command
from skipstone.bench.workloads import Arrivals, Load, Workload
from skipstone.engine.stream import Stream
from skipstone.loaded import LoadedModel, load_model
from skipstone.types import Progress, Request, SamplingParams

_METHOD = (
    "The model is loaded twice: in a server, and in this process, where an event loop reads its "
    "streams. After a warm-up the two take turns, and the one to go first changes every round. A "
    "ratio is taken within each round; figures are medians, with the rounds' range. Speculation is "
    "off. The HTTP client shares the server's cores.",
    *workloads.METHOD,
)
_TARGET = 0.95
_SETTLE_S = 0.1  # For the other engine's workers to stop spinning.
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
        address = stack.enter_context(run_server("Skipstone", skipstone_command(subject))).address
        words, model_id = Words(model.tokenizer), address.model_id()

        def over_http(workload: Workload) -> float:
            replies = workloads.run_load(address, model_id, workload.load, words)
            return workloads.rate(address.label, workload, replies, words)

        def in_process(workload: Workload) -> float:
            arrivals = asyncio.run(_decode(model, workload.load, words))
            return workloads.decode_rate("The engine", arrivals)

        rows = [_compare(w, over_http, in_process, rounds, progress) for w in _WORKLOADS]
    return new_report(
        "overhead",
        _METHOD,
        model=subject.model,
        quantization=subject.quantization,
        isa=model.facts["isa"],
        threads=model.facts["threads"],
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
            time.sleep(_SETTLE_S)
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


async def _decode(model: LoadedModel, load: Load, words: Words) -> list[Arrivals]:
    async def read(stream: Stream) -> Arrivals:
        with stream:
            return [(time.perf_counter(), len(delta.token_ids)) async for delta in stream]

    params = SamplingParams(
        max_tokens=load.new_tokens,
        temperature=0,
        ignore_eos=True,
        logit_bias={words.forced_id: 100},
    )
    prompts = [words.prompt(load.prompt_tokens) for _ in range(load.streams)]
    streams = [model.submit(Request(id="bench", prompt=p, params=params)) for p in prompts]
    return await asyncio.gather(*map(read, streams))
