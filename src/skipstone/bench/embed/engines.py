"""Interleaved trials of Skipstone and its peers at one task, and the figures that they give."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from skipstone.backends.protocol import Floats
from skipstone.bench.embed.peers import Peer, best_batch_size
from skipstone.bench.harness.rounds import interleave, ratio_spread, spread, track
from skipstone.types import Progress

SKIPSTONE, TORCH, ONNX = "Skipstone", "PyTorch", "ONNX Runtime"


@dataclass(frozen=True, kw_only=True)
class Workload:
    name: str  # For the progress bars.
    items: Sequence[Any]  # Passages, or pairs of a query and a passage.
    tokens: int  # In all of `items`.
    request_size: int
    queries: Sequence[Sequence[Any]]  # The inputs of each request whose latency is timed.
    compare: Callable[[Floats, Floats], dict[str, float]]  # An engine's values with float32's.


def compare_engines(
    engines: Mapping[str, Peer], workload: Workload, rounds: int, progress: Progress
) -> dict[str, dict[str, Any]]:
    """Each engine's figures, by its name. Skipstone is one of them."""
    items, sizes = workload.items, {SKIPSTONE: workload.request_size}
    engines[SKIPSTONE](items[: workload.request_size], workload.request_size)  # A warm-up.
    for name in track(
        sorted(engines.keys() - sizes), f"Tuning the {workload.name} peers", progress
    ):
        sizes[name] = best_batch_size(engines[name], items)

    def trial(name: str) -> Callable[[int], tuple[float, float, Floats]]:
        def run(_round: int) -> tuple[float, float, Floats]:
            seconds, values = engines[name](items, sizes[name])
            latencies = [engines[name](query, sizes[name]).seconds for query in workload.queries]
            return workload.tokens / seconds, statistics.median(latencies), values

        return run

    trials = {name: trial(name) for name in engines}
    results = interleave(trials, range(rounds), f"Measuring {workload.name}", progress)
    rates = {name: [each[0] for each in results[name]] for name in engines}
    latencies = {name: [each[1] for each in results[name]] for name in engines}
    reference = results[TORCH][0][2] if TORCH in engines else None
    return {
        name: {
            "batch_size": sizes[name],
            "tokens_per_s": spread(rates[name]),
            "latency_s": spread(latencies[name]),
            # Above 1, Skipstone is the faster in both.
            "rate_ratio": ratio_spread(rates[SKIPSTONE], rates[name]),
            "latency_ratio": ratio_spread(latencies[name], latencies[SKIPSTONE]),
            **({} if reference is None else workload.compare(results[name][0][2], reference)),
        }
        for name in engines
    }


def cosines(vectors: Floats, reference: Floats) -> dict[str, float]:
    ours, theirs = vectors.astype(np.float64), reference.astype(np.float64)
    each = np.vecdot(ours, theirs) / np.sqrt(np.vecdot(ours, ours) * np.vecdot(theirs, theirs))
    return {"mean_cosine": float(each.mean()), "least_cosine": float(each.min())}


def correlation(scores: Floats, reference: Floats) -> dict[str, float]:
    """Empty if either has no spread, as a single score has none."""
    if not (np.ptp(scores) and np.ptp(reference)):
        return {}
    return {"correlation": float(np.corrcoef(scores, reference)[0, 1])}
