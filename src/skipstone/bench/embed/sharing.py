"""How smoothly a reply streams while the same server embeds in bulk, and what each gives up."""

import statistics
import time
from collections.abc import Callable
from typing import Any

from skipstone.bench.harness.gaps import gaps_beside
from skipstone.bench.harness.model import RandomPrompts
from skipstone.bench.harness.rounds import interleave, ratio_spread, spread
from skipstone.bench.harness.servers import ServerAddress
from skipstone.types import Progress

_ALONE_S = 1.0


def measure_sharing(
    address: ServerAddress,
    prompts: RandomPrompts,
    embed: Callable[[], float],
    rounds: int,
    progress: Progress,
) -> dict[str, Any]:
    """`embed` sends the bulk, and returns its rate. The chat model is the server's first."""
    trials: dict[str, Callable[[int], tuple[Any, list[float]]]] = {
        "stream": lambda _: gaps_beside(address, prompts, lambda: time.sleep(_ALONE_S)),
        "bulk": lambda _: (embed(), []),
        "both": lambda _: gaps_beside(address, prompts, embed),
    }
    results = interleave(trials, range(rounds), "Measuring a stream", progress)
    alone, beside = ([rate for rate, _ in results[name]] for name in ("bulk", "both"))
    return {
        "alone": _figures([gaps for _, gaps in results["stream"]], alone),
        "together": _figures([gaps for _, gaps in results["both"]], beside),
        "rate_kept": ratio_spread(beside, alone),
    }


def _figures(gaps: list[list[float]], rates: list[float]) -> dict[str, Any]:
    return {
        "median_gap_s": spread([statistics.median(each) for each in gaps]),
        "longest_gap_s": spread([max(each) for each in gaps]),
        "stream_tokens_per_s": spread([len(each) / sum(each) for each in gaps]),
        "bulk_tokens_per_s": spread(rates),
    }
