"""Checks of Skipstone alone: where a step's time goes, and how time grows with the work."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from skipstone.bench import machine as limits
from skipstone.bench.compare.engines import Own
from skipstone.bench.harness.workloads import Load
from skipstone.bench.machine import Limits
from skipstone.cache.store import Span
from skipstone.types import Request, SamplingParams

METHOD = (
    "A step of 8 rows is one token for each of 8 sequences, logits included, and alternates with "
    "a step of 1. Python's share is all of a single stream's time that is not spent inside the "
    "core, so it includes the bindings; that stream samples at temperature 0.8 and top-p 0.9. "
    "Growth is the ratio of two times over the ratio of "
    "their work, which is their multiply-adds, each at the machine's rate for its type."
)

_CONTEXT, _ROWS, _PAIRS = 16, 8, 12
_SAMPLED = Load(1, 16, 129)


@dataclass(frozen=True)
class Figure:
    title: str
    target: float | None = None  # The most that it should be.
    style: str = ".2f"


@dataclass(frozen=True)
class Check:
    name: str
    context: int
    measure: Callable[[Own, Limits], Sequence[float]]
    figures: dict[str, Figure]  # In the order that `measure` gives them.


def _step_rows(side: Own, _: Limits) -> Sequence[float]:
    backend, store = side.backend, side.backend.state  # Its engine is idle.
    states = [store.create()[0] for _ in range(_ROWS)]

    def step_s(rows: int) -> float:
        spans = [Span(state, _CONTEXT, side.words.prompt(1), 1) for state in states[:rows]]
        started = time.perf_counter()
        backend.head(backend.forward(spans).hidden)
        elapsed_s = time.perf_counter() - started
        for state in states[:rows]:
            store.truncate(state, _CONTEXT)
            store.reserve(state, _CONTEXT + 1)
        return elapsed_s

    try:
        for state in states:
            tokens = side.words.prompt(_CONTEXT)
            store.reserve(state, _CONTEXT + 1)
            backend.forward([Span(state, 0, tokens, 0)])
            store.commit(state, tokens, _CONTEXT)
        pairs = [(step_s(1), step_s(_ROWS)) for _ in range(_PAIRS)]
    finally:
        for state in states:
            store.free(state)
    return [statistics.median(many / one for one, many in pairs)]


def _shares(side: Own, _: Limits) -> Sequence[float]:
    runtime = side.backend.sampler.runtime
    marks: list[tuple[float, float, float]] = []

    def mark() -> None:
        marks.append((time.perf_counter(), runtime.busy_s, runtime.sampling_s))

    params = SamplingParams(
        max_tokens=_SAMPLED.new_tokens, temperature=0.8, top_p=0.9, ignore_eos=True
    )
    request = Request(id="bench", prompt=side.words.prompt(_SAMPLED.prompt_tokens), params=params)
    side.model.submit(request, notify=mark).result()
    # The last mark comes after the last token, and so may not have been made yet.
    first, last = marks[0], marks[_SAMPLED.new_tokens - 2]
    wall_s, core_s, sampled_s = (late - early for early, late in zip(first, last, strict=True))
    return [1 - core_s / wall_s, sampled_s / wall_s]


def _growth(phase: str, loads: tuple[Load, Load], side: Own, machine: Limits) -> Sequence[float]:
    times, works = [], []
    for load in loads:
        tokens = load.prompt_tokens if phase == "prompt" else load.streams
        times.append(tokens / side.run(load)[phase])
        works.append(limits.bound(side.cost, machine, load, phase).compute_s)
    time_ratio, work_ratio = times[1] / times[0], works[1] / works[0]
    return [time_ratio, work_ratio, time_ratio / work_ratio]


def _growth_check(name: str, title: str, phase: str, small: Load, large: Load) -> Check:
    figures = {
        "time_ratio": Figure(f"{title}: time"),
        "work_ratio": Figure(f"{title}: work"),
        "growth": Figure(f"{title}: time over work", 1.0),
    }
    return Check(name, large.context, partial(_growth, phase, (small, large)), figures)


CHECKS = (
    Check("rows-8", _CONTEXT + 1, _step_rows, {"ratio": Figure("A step of 8 rows over 1", 1.4)}),
    Check(
        "shares",
        _SAMPLED.context,
        _shares,
        {
            "python": Figure("Python's share of a step", 0.03, ".1%"),
            "sampling": Figure("Top-p sampling's share", 0.02, ".1%"),
        },
    ),
    _growth_check("growth-streams", "6 to 64 streams", "decode", Load(6, 4, 33), Load(64, 4, 33)),
    _growth_check(
        "growth-prompt", "800 to 8,000 tokens", "prompt", Load(1, 800, 1), Load(1, 8000, 1)
    ),
)
