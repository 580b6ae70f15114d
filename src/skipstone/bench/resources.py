"""What a server costs apart from speed: its start, its memory and its idle CPU."""

import json
import math
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from typing import Any, TypeVar

from skipstone.bench.harness.model import ModelFacts, prepare_model
from skipstone.bench.harness.results import BenchError, Report, Subject, new_report
from skipstone.bench.harness.servers import Server, run_server, skipstone_command
from skipstone.bench.harness.streams import stream_completions
from skipstone.bench.harness.workloads import Load, run_load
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


@dataclass(frozen=True)
class Figure:
    name: str
    title: str
    value: float
    unit: str  # "s", "bytes" or "cores".
    budget: float | None = None


@dataclass(frozen=True)
class Trial:
    """What the checks share."""

    subject: Subject
    facts: ModelFacts
    idle_s: float
    requests: int

    def serve(self, *options: str) -> AbstractContextManager[Server]:
        return run_server("Skipstone", skipstone_command(self.subject, *options))

    def send(self, server: Server, *loads: Load) -> None:
        for load in loads:
            run_load(server.address, server.address.model_id(), load, self.facts.words)

    def memory_budget(self, *sequence_tokens: int) -> float:
        size = self.facts.page_size
        kv_tokens = sum(math.ceil(tokens / size) * size for tokens in sequence_tokens)
        kv_bytes = kv_tokens * self.facts.kv_bytes_per_token
        return 1.15 * self.facts.weight_bytes + kv_bytes + 250e6


def _start(trial: Trial) -> list[Figure]:
    if ChatTemplate.load(trial.facts.folder) is None:
        route, body = "completions", {"prompt": "Hello", "max_tokens": 1}
    else:
        route = "chat/completions"
        body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
    ready, answered = [], []
    for _ in range(1 + _STARTS):  # The first fills the system's caches, and does not count.
        with trial.serve() as server:
            ready.append(time.perf_counter() - server.launched_at)
            _post(server, route, body, 200)
            answered.append(time.perf_counter() - server.launched_at)
    return [
        Figure("ready", "Launch to /health, median", statistics.median(ready[1:]), "s"),
        Figure("answer", "Launch to first answer, median", statistics.median(answered[1:]), "s", 1),
    ]


def _memory(trial: Trial) -> list[Figure]:
    loads = [Load(1, min(1024, trial.facts.max_model_len - 16), 16), Load(16, 16, 16)]
    with trial.serve() as server:
        _, peak = _peak_memory(server, lambda: trial.send(server, *loads))
    lengths = [load.prompt_tokens + load.new_tokens for load in loads for _ in range(load.streams)]
    title = f"Peak memory: a prompt of {loads[0].prompt_tokens:,}, then 16 streams"
    return [Figure("memory", title, peak, "bytes", trial.memory_budget(*lengths))]


def _idle(trial: Trial) -> list[Figure]:
    with trial.serve() as server:
        trial.send(server, Load(1, 16, 16))
        began_at, before = time.perf_counter(), _cpu_s(server)
        time.sleep(trial.idle_s)
        cores = (_cpu_s(server) - before) / (time.perf_counter() - began_at)
    return [Figure("idle", f"CPU while idle for {trial.idle_s:g} s", cores, "cores")]


def _health(trial: Trial) -> list[Figure]:
    sentence = "The tide went out and left the boats lying in the mud. "
    body = {"prompt": sentence * (_HUGE_PROMPT_BYTES // len(sentence)), "max_tokens": 1}
    with trial.serve() as server:

        def latency_s() -> float:
            began_at = time.perf_counter()
            if (status := server.address.fetch("/health")[0]) != 200:
                raise BenchError(f"/health answered with HTTP status {status} under load.")
            return time.perf_counter() - began_at

        quiet = [latency_s() for _ in range(20)]
        began_at = time.perf_counter()
        _, busy = _poll_during(lambda: _post(server, "completions", body, 400), latency_s)
        refusal_s = time.perf_counter() - began_at
    return [
        Figure("health_quiet", "Slowest /health, idle", max(quiet), "s"),
        Figure("health_busy", "Slowest /health, while a 2 MB prompt is refused", max(busy), "s"),
        Figure("refusal", "Time to refuse that prompt", refusal_s, "s"),
    ]


def _logprobs(trial: Trial) -> list[Figure]:
    tokens = min(_LOGPROB_TOKENS, trial.facts.max_model_len - 1)
    prompt = trial.facts.words.prompt(tokens)
    body = {"prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": 0}
    with trial.serve() as server:
        reply, peak = _peak_memory(server, lambda: _post(server, "completions", body, 200))
    if (scored := len(reply["choices"][0]["logprobs"]["token_logprobs"])) != tokens:
        raise BenchError(f"The server scored {scored} tokens of a prompt of {tokens}.")
    title = f"Peak memory: log-probabilities of a prompt of {tokens:,}"
    return [Figure("logprobs", title, peak, "bytes", trial.memory_budget(tokens))]


def _novel_request(trial: Trial, number: int) -> dict[str, Any]:
    # The keys are optional, so that the first is the model's choice and needs a mask.
    properties = {
        f"a{number}": {"type": "string", "pattern": f"^[a-z]+{number}$"},
        f"b{number}": {"type": "integer", "maximum": number},
    }
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    # Each prompt is just over a page, so each leaves something in the prefix cache.
    prompt = trial.facts.words.prompt(trial.facts.page_size + 4)
    return {"prompt": prompt, "max_tokens": 4, "structured_outputs": {"json": schema}}


def _growth(trial: Trial) -> list[Figure]:
    kv_tokens = 32 * trial.facts.page_size
    context = min(kv_tokens, trial.facts.max_model_len)
    resident = []
    with trial.serve(
        "--kv-cache-tokens", str(kv_tokens), "--max-model-len", str(context)
    ) as server:
        for first in range(0, max(trial.requests, 2 * _GROWTH_STREAMS), _GROWTH_STREAMS):
            bodies = [_novel_request(trial, first + at) for at in range(_GROWTH_STREAMS)]
            for reply in stream_completions(server.address, bodies):
                if not (reply.chunks and reply.chunks[0][1].startswith("{")):
                    raise BenchError("The server did not hold a reply to its schema.")
            resident.append(server.process.memory_info().rss)
    title = f"Memory after {len(resident) * _GROWTH_STREAMS:,} short requests"
    growth = resident[-1] - resident[len(resident) // 2 - 1]
    return [
        Figure("settled", title, resident[-1], "bytes", trial.memory_budget(kv_tokens)),
        Figure("growth", "Its growth over the second half of them", growth, "bytes"),
    ]


CHECKS: dict[str, Callable[[Trial], list[Figure]]] = {
    "start": _start,
    "memory": _memory,
    "idle": _idle,
    "health": _health,
    "logprobs": _logprobs,
    "growth": _growth,
}


def bench_resources(
    subject: Subject, checks: Sequence[str], *, idle_s: float, requests: int, progress: Progress
) -> Report:
    trial = Trial(subject, prepare_model(subject, progress), idle_s, requests)
    figures = []
    for done, name in enumerate(checks):
        progress("Measuring", done, len(checks))
        figures += CHECKS[name](trial)
    progress("Measuring", len(checks), len(checks))
    return new_report(
        "resources",
        _METHOD,
        model=subject.model,
        quantization=subject.quantization,
        threads=trial.facts.threads,
        isa=trial.facts.isa,
        weight_bytes=trial.facts.weight_bytes,
        figures=[asdict(figure) for figure in figures],
    )


def _post(server: Server, route: str, body: object, expected_status: int) -> Any:
    status, reply = server.address.fetch(f"/v1/{route}", json.dumps(body).encode())
    if status != expected_status:
        raise BenchError(
            f"/v1/{route} answered with HTTP status {status}, not {expected_status}: "
            f"{reply[:500].decode(errors='replace')}"
        )
    return json.loads(reply)


def _poll_during(work: Callable[[], T], probe: Callable[[], float]) -> tuple[T, list[float]]:
    """The result of `work`, and what `probe` gave from its start until its end."""
    pool = ThreadPoolExecutor(1)
    future = pool.submit(work)
    pool.shutdown(wait=False)  # So that Ctrl-C need not wait for the request.
    samples = [probe()]
    while not future.done():
        time.sleep(_POLL_S)
        samples.append(probe())
    return future.result(), samples


def _peak_memory(server: Server, work: Callable[[], T]) -> tuple[T, float]:
    result, samples = _poll_during(work, lambda: server.process.memory_info().rss)
    return result, max(samples)


def _cpu_s(server: Server) -> float:
    times = server.process.cpu_times()
    return times.user + times.system
