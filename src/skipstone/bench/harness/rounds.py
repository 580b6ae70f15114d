"""Repeated trials: their order, their progress and their summary.

In a round, each of the things compared has one trial. A machine's speed drifts, so the order is
reversed every round, and ratios are taken within a round.
"""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeAlias, TypeVar

from skipstone.types import Progress

T = TypeVar("T")
R = TypeVar("R")
Spread: TypeAlias = dict[str, Any]


def settle() -> None:
    """Wait before a trial, until the workers of the engine that ran last have stopped spinning."""
    time.sleep(0.1)


def round_order(items: Iterable[T], round_index: int) -> list[T]:
    return list(items)[:: -1 if round_index % 2 else 1]


def track(items: Collection[T], stage: str, progress: Progress) -> Iterator[T]:
    """Iterate over `items`, reporting how many are done."""
    for done, item in enumerate(items):
        progress(stage, done, len(items))
        yield item
    if items:
        progress(stage, len(items), len(items))


def interleave(
    trials: Mapping[str, Callable[[T], R]], inputs: Sequence[T], stage: str, progress: Progress
) -> dict[str, list[R]]:
    """Run a round of `trials` on each input, and return each one's results by its name."""
    results: dict[str, list[R]] = {name: [] for name in trials}
    for index, item in enumerate(track(inputs, stage, progress)):
        for name in round_order(trials, index):
            settle()
            results[name].append(trials[name](item))
    return results


def run_in_background(work: Callable[[], T]) -> Future[T]:
    pool = ThreadPoolExecutor(1)
    future = pool.submit(work)
    pool.shutdown(wait=False)  # So that Ctrl-C need not wait for the work.
    return future


def spread(values: Sequence[float]) -> Spread:
    """A few rounds cannot support a confidence interval, so give their range and all of them."""
    return {
        "median": statistics.median(values),
        "min": min(values),
        "max": max(values),
        "rounds": list(values),
    }


def ratio_spread(values: Iterable[float], baseline: Iterable[float]) -> Spread:
    """The spread of each round's ratio, over the rounds that both have."""
    return spread([value / base for value, base in zip(values, baseline, strict=False)])


def group_by(items: Iterable[T], key: Callable[[T], R]) -> defaultdict[R, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups
