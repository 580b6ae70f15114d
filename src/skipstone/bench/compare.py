"""Skipstone's server beside a peer's, through HTTP, in one interleaved run."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict
from typing import Any

import psutil

from skipstone.bench import limits, workloads
from skipstone.bench.limits import Limits, ModelCost, measure_limits
from skipstone.bench.model import Words, prepare_model
from skipstone.bench.report import BenchError, Report, Subject, new_report, spread
from skipstone.bench.servers import Address, run_server, skipstone_command, split_server_command
from skipstone.bench.workloads import Load, Workload
from skipstone.types import Progress

_METHOD = (
    "After a warm-up, the servers take turns on each workload, and the one to go first changes "
    "every round. A ratio is taken within each round; figures are medians, with the rounds' range. "
    "Skipstone's speculation is off.",
    *workloads.METHOD,
    "The limit is the tighter of two bounds: the weights, keys and values to read at the memory's "
    "rate, and the multiply-adds of the matrix products and of attention at their types' rates.",
    limits.METHOD,
)
_LIMIT_ROUNDS = 2
# Long enough for the workers of the server that ran last to stop spinning.
_SETTLE_S = 0.2

# By workload and then by server, the tokens a second of each round.
Rates = dict[str, dict[str, list[float]]]


def bench_compare(
    subject: Subject,
    chosen: Sequence[Workload],
    *,
    rounds: int,
    peer_url: str | None = None,
    peer_command: str | None = None,
    progress: Progress,
) -> Report:
    peer = None if peer_url is None else Address.from_url("The peer", peer_url)
    peer_words = None if peer_command is None else split_server_command(peer_command)
    facts = prepare_model(subject, progress)
    for workload in chosen:
        if (needed := workload.load.prompt_tokens + workload.load.new_tokens) > facts.max_model_len:
            raise BenchError(
                f"The workload {workload.name} needs a context of {needed} tokens, and the model "
                f"has {facts.max_model_len}. Pick others with --workloads."
            )

    machine = measure_limits(subject.threads, _LIMIT_ROUNDS)
    with ExitStack() as stack:
        if peer_words:
            peer = stack.enter_context(run_server("The peer", peer_words)).address
        ours = stack.enter_context(run_server("Skipstone", skipstone_command(subject))).address
        servers = {"skipstone": ours} if peer is None else {"skipstone": ours, "peer": peer}
        client_s, other_s, began_at = time.process_time(), _other_cpu_s(), time.perf_counter()
        rates = interleave(servers, chosen, facts.words, rounds, progress)
        wall_s = time.perf_counter() - began_at
        client_share = (time.process_time() - client_s) / wall_s
        other_share = max(0.0, _other_cpu_s() - other_s) / wall_s
    machine = machine.best(measure_limits(subject.threads, _LIMIT_ROUNDS))

    return new_report(
        "compare",
        _METHOD,
        model=subject.model,
        quantization=subject.quantization,
        peer=peer_url or peer_command,
        rounds=rounds,
        limits=asdict(machine),
        cost=asdict(facts.cost),
        client_cpu_share=client_share,
        # A peer that this process did not start cannot be told from other programs.
        other_cpu_share=other_share if peer_url is None else None,
        workloads=[summarize(w, rates[w.name], facts.cost, machine) for w in chosen],
    )


def interleave(
    servers: Mapping[str, Address],
    chosen: Sequence[Workload],
    words: Words,
    rounds: int,
    progress: Progress,
) -> Rates:
    """A machine's speed drifts, so runs that are compared stand next to each other in time."""
    loads = list(dict.fromkeys(workload.load for workload in chosen))
    model_ids = {side: address.model_id() for side, address in servers.items()}
    for side, address in servers.items():
        for load in loads:
            warm_up = Load(load.streams, min(load.prompt_tokens, 128), min(load.new_tokens, 8))
            workloads.run_load(address, model_ids[side], warm_up, words)

    sides = list(servers)
    runs = [
        (load, side)
        for index in range(rounds)
        for load in loads
        for side in (sides[::-1] if index % 2 else sides)
    ]
    rates: Rates = {workload.name: defaultdict(list) for workload in chosen}
    for done, (load, side) in enumerate(runs):
        progress("Measuring", done, len(runs))
        time.sleep(_SETTLE_S)
        replies = workloads.run_load(servers[side], model_ids[side], load, words)
        for workload in chosen:
            if workload.load == load:
                rate = workloads.rate(servers[side].label, workload, replies, words)
                rates[workload.name][side].append(rate)
    progress("Measuring", len(runs), len(runs))
    return rates


def summarize(
    workload: Workload, rates: Mapping[str, Sequence[float]], cost: ModelCost, machine: Limits
) -> dict[str, Any]:
    load, ours, theirs = workload.load, rates["skipstone"], rates.get("peer")
    if workload.phase == "prompt":
        bound = limits.prompt_bound(cost, machine, load.prompt_tokens)
    else:
        mean_context = load.prompt_tokens + load.new_tokens / 2
        bound = limits.decode_bound(cost, machine, load.streams, mean_context)
    return {
        "name": workload.name,
        "title": workload.title,
        **asdict(load),
        "skipstone_tokens_per_s": spread(ours),
        "peer_tokens_per_s": spread(theirs) if theirs else None,
        "ratio": spread([a / b for a, b in zip(ours, theirs, strict=True)]) if theirs else None,
        "limit_tokens_per_s": bound.tokens_per_s,
        "limited_by": bound.by,
        "share_of_limit": spread(ours)["median"] / bound.tokens_per_s,
    }


def _other_cpu_s() -> float:
    """CPU time that went neither to this process nor to its servers, and so disturbed them."""
    times = psutil.cpu_times()
    busy_s = times.user + times.nice + times.system + getattr(times, "steal", 0.0)
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with suppress(psutil.Error):
            own = process.cpu_times()
            busy_s -= own.user + own.system
    return busy_s
