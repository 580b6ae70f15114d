"""What a server costs apart from speed: its start, its memory and its idle CPU."""

import json
import math
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any, NamedTuple, TypeVar

from skipstone.bench.harness.model import BenchSpec, PackedModel
from skipstone.bench.harness.results import BenchError, Report, new_report
from skipstone.bench.harness.rounds import run_in_background, track
from skipstone.bench.harness.servers import ServerProcess
from skipstone.bench.harness.streams import stream_completions
from skipstone.bench.harness.tables import Drawing, format_mb, new_table, verdict
from skipstone.bench.harness.workloads import BatchShape, send_batch
from skipstone.chat.template import ChatTemplate
from skipstone.types import Progress

_METHOD = (
    "Each check has a server of its own, started with the weights already packed. Memory is the "
    "server's resident set, mapped weights included; a peak is sampled every 20 ms.",
    "The memory budget is 1.15 times the packed weights, plus the KV pages that the requests "
    "filled, plus 250 MB.",
    "Growth is measured with a small KV cache, which the prefix cache soon fills, and compares "
    "the end of the run with its middle. Each request has a new prompt and a new JSON schema.",
)
_STARTS = 3
_POLL_S = 0.02
_HUGE_PROMPT_BYTES = 2_000_000
_LOGPROB_TOKENS = 8000
_GROWTH_STREAMS = 8

T = TypeVar("T")


class Reading(NamedTuple):
    name: str
    title: str
    value: float
    unit: str  # "s", "bytes" or "cores".
    budget: float | None = None


def _check_start(model: PackedModel, args: Namespace) -> Iterator[Reading]:
    if ChatTemplate.load(model.folder) is None:
        route, body = "completions", {"prompt": "Hello", "max_tokens": 1}
    else:
        route = "chat/completions"
        body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
    ready, answered = [], []
    for _ in range(1 + _STARTS):  # The first fills the system's caches, and does not count.
        with model.spec.serve() as server:
            ready.append(time.perf_counter() - server.launched_at)
            _post(server, route, body, 200)
            answered.append(time.perf_counter() - server.launched_at)
    yield Reading("ready", "Launch to /health, median", median(ready[1:]), "s")
    yield Reading("answer", "Launch to first answer, median", median(answered[1:]), "s", 1)


def _check_memory(model: PackedModel, args: Namespace) -> Iterator[Reading]:
    shapes = [BatchShape(1, min(1024, model.info.max_model_len - 16), 16), BatchShape(16, 16, 16)]
    with model.spec.serve() as server:
        _, peak = _peak_memory(
            server, lambda: [send_batch(server.address, model.prompts, shape) for shape in shapes]
        )
    lengths = [shape.context for shape in shapes for _ in range(shape.streams)]
    title = f"Peak memory: a prompt of {shapes[0].prompt_tokens:,}, then 16 streams"
    yield Reading("memory", title, peak, "bytes", _memory_budget(model, *lengths))


def _check_idle(model: PackedModel, args: Namespace) -> Iterator[Reading]:
    with model.spec.serve() as server:
        send_batch(server.address, model.prompts, BatchShape(1, 16, 16))
        began_at, before = time.perf_counter(), server.process.cpu_times()
        time.sleep(args.idle_seconds)
        after = server.process.cpu_times()
        cpu_s = after.user + after.system - (before.user + before.system)
        cores = cpu_s / (time.perf_counter() - began_at)
    yield Reading("idle", f"CPU while idle for {args.idle_seconds:g} s", cores, "cores")


def _check_health(model: PackedModel, args: Namespace) -> Iterator[Reading]:
    sentence = "The tide went out and left the boats lying in the mud. "
    body = {"prompt": sentence * (_HUGE_PROMPT_BYTES // len(sentence)), "max_tokens": 1}
    with model.spec.serve() as server:

        def latency_s() -> float:
            began_at = time.perf_counter()
            if (status := server.address.fetch("/health")[0]) != 200:
                raise BenchError(f"/health answered with HTTP status {status} under load.")
            return time.perf_counter() - began_at

        quiet = [latency_s() for _ in range(20)]
        began_at = time.perf_counter()
        _, busy = _poll_during(lambda: _post(server, "completions", body, 400), latency_s)
        refusal_s = time.perf_counter() - began_at
    yield Reading("health_quiet", "Slowest /health, idle", max(quiet), "s")
    yield Reading("health_busy", "Slowest /health, while a 2 MB prompt is refused", max(busy), "s")
    yield Reading("refusal", "Time to refuse that prompt", refusal_s, "s")


def _check_logprobs(model: PackedModel, args: Namespace) -> Iterator[Reading]:
    tokens = min(_LOGPROB_TOKENS, model.info.max_model_len - 1)
    body = {"prompt": model.prompts.token_ids(tokens), "echo": True, "logprobs": 1, "max_tokens": 0}
    with model.spec.serve() as server:
        reply, peak = _peak_memory(server, lambda: _post(server, "completions", body, 200))
    if (scored := len(reply["choices"][0]["logprobs"]["token_logprobs"])) != tokens:
        raise BenchError(f"The server scored {scored} tokens of a prompt of {tokens}.")
    title = f"Peak memory: log-probabilities of a prompt of {tokens:,}"
    yield Reading("logprobs", title, peak, "bytes", _memory_budget(model, tokens))


def _unique_request(model: PackedModel, number: int) -> dict[str, Any]:
    # The keys are optional, so that the first is the model's choice and needs a token mask.
    properties = {
        f"a{number}": {"type": "string", "pattern": f"^[a-z]+{number}$"},
        f"b{number}": {"type": "integer", "maximum": number},
    }
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    # Each prompt is just over a page, so each leaves something in the prefix cache.
    prompt = model.prompts.token_ids(model.page_size + 4)
    return {"prompt": prompt, "max_tokens": 4, "structured_outputs": {"json": schema}}


def _check_growth(model: PackedModel, args: Namespace) -> Iterator[Reading]:
    kv_tokens = 32 * model.page_size
    context = min(kv_tokens, model.info.max_model_len)
    resident = []
    with model.spec.serve("--kv-cache-tokens", kv_tokens, "--max-model-len", context) as server:
        for first in range(0, max(args.requests, 2 * _GROWTH_STREAMS), _GROWTH_STREAMS):
            bodies = [_unique_request(model, first + at) for at in range(_GROWTH_STREAMS)]
            for reply in stream_completions(server.address, bodies):
                if not (reply.chunks and reply.chunks[0][1].startswith("{")):
                    raise BenchError("The server did not hold a reply to its schema.")
            resident.append(server.process.memory_info().rss)
    title = f"Memory after {len(resident) * _GROWTH_STREAMS:,} short requests"
    yield Reading("settled", title, resident[-1], "bytes", _memory_budget(model, kv_tokens))
    growth = resident[-1] - resident[len(resident) // 2 - 1]
    yield Reading("growth", "Its growth over the second half of them", growth, "bytes")


CHECKS: dict[str, Callable[[PackedModel, Namespace], Iterator[Reading]]] = {
    "start": _check_start,
    "memory": _check_memory,
    "idle": _check_idle,
    "health": _check_health,
    "logprobs": _check_logprobs,
    "growth": _check_growth,
}


def measure(args: Namespace, progress: Progress) -> Report:
    model = PackedModel(BenchSpec.from_args(args), progress)
    checks = track(args.checks, "Measuring", progress)
    figures = [reading._asdict() for name in checks for reading in CHECKS[name](model, args)]
    size = model.info.weight_bytes
    return new_report("resources", _METHOD, **model.facts, weight_bytes=size, figures=figures)


def draw(report: Report) -> Drawing:
    formats: dict[str, Callable[[float], str]] = {
        "bytes": lambda size: f"{format_mb(size)} MB",
        "cores": "{:.2%} of a core".format,
        "s": lambda seconds: f"{seconds * 1e3:,.0f} ms",
    }
    table = new_table("Figure", "Measured", "Budget", "")
    for row in report["figures"]:
        value, budget, show = row["value"], row["budget"], formats[row["unit"]]
        against = () if budget is None else (show(budget), verdict(value <= budget))
        table.add_row(row["title"], show(value), *against)
    yield f"Packed weights: {format_mb(report['weight_bytes'])} MB"
    yield table


def _memory_budget(model: PackedModel, *sequence_tokens: int) -> float:
    rounded = (math.ceil(tokens / model.page_size) * model.page_size for tokens in sequence_tokens)
    kv_bytes = sum(map(model.info.kv_bytes, rounded))
    return 1.15 * model.info.weight_bytes + kv_bytes + 250e6


def _post(server: ServerProcess, route: str, body: dict[str, Any], expected_status: int) -> Any:
    status, reply = server.address.fetch(f"/v1/{route}", body)
    if status != expected_status:
        raise BenchError(
            f"/v1/{route} answered with HTTP status {status}, not {expected_status}: "
            f"{reply[:500].decode(errors='replace')}"
        )
    return json.loads(reply)


def _poll_during(work: Callable[[], T], probe: Callable[[], float]) -> tuple[T, list[float]]:
    """The result of `work`, and what `probe` gave from its start until its end."""
    future, samples = run_in_background(work), [probe()]
    while not future.done():
        time.sleep(_POLL_S)
        samples.append(probe())
    return future.result(), samples


def _peak_memory(server: ServerProcess, work: Callable[[], T]) -> tuple[T, float]:
    result, samples = _poll_during(work, lambda: server.process.memory_info().rss)
    return result, max(samples)
