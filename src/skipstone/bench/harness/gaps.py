"""The gaps between a stream's tokens while its server does other work."""

import time
from collections.abc import Callable, Sequence
from itertools import islice, pairwise
from typing import TypeVar

import httpx

from skipstone.bench.harness.model import RandomPrompts
from skipstone.bench.harness.results import BenchError
from skipstone.bench.harness.rounds import run_in_background
from skipstone.bench.harness.servers import ServerAddress

T = TypeVar("T")


def gaps_beside(
    address: ServerAddress, prompts: RandomPrompts, work: Callable[[], T]
) -> tuple[T, list[float]]:
    """Read a reply from one chunk before `work` starts until one after it ends."""

    def timed_work() -> tuple[float, T, float]:
        return time.perf_counter(), work(), time.perf_counter()

    # The server stops this reply at the end of the context.
    body = {"prompt": prompts.token_ids(16), "max_tokens": 2**30, "stream": True}
    body |= {"temperature": 0, **prompts.sampling}
    url = f"http://{address.host}:{address.port}{address.api}/completions"
    try:
        with httpx.stream("POST", url, json=body, timeout=600, trust_env=False) as response:
            lines = response.raise_for_status().iter_lines()
            chunks = (line for line in lines if line.startswith("data: {"))
            arrivals = [time.perf_counter() for _ in islice(chunks, 1)]
            working = run_in_background(timed_work)
            for _ in chunks:
                done = working.done()  # Read first, so that the last arrival is after its end.
                arrivals.append(time.perf_counter())
                if done:
                    break
    except httpx.HTTPError as error:
        raise address.unreachable(error) from error
    start, result, stop = working.result()
    return result, gaps_during(arrivals, start, stop)


def gaps_during(arrivals: Sequence[float], start: float, stop: float) -> list[float]:
    """The times between neighbouring arrivals, for those that overlap the interval at all."""
    if not arrivals or arrivals[0] > start or arrivals[-1] < stop:
        raise BenchError(
            "The streamed reply did not last for the whole of the work beside it. Use a model with "
            "a longer context."
        )
    return [late - early for early, late in pairwise(arrivals) if late > start and early < stop]
