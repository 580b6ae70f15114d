"""Measures what each product's input looks like, on text that the model writes itself.

So no data ships with Skipstone, and as the seed is fixed and the core is exact, every machine packs
the same bytes.
"""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial

import skipstone._core as _core
from skipstone.backends.cpu.backend import CpuBackend
from skipstone.backends.cpu.drafter import NativeHead, borrowed
from skipstone.backends.cpu.memory import KVSize, pages_for
from skipstone.backends.protocol import Draw, Floats, SamplingRule
from skipstone.cache.store import Span
from skipstone.graph.plan import Plan
from skipstone.models.drafter import DrafterPlan
from skipstone.quantize import calibration_data as sampling
from skipstone.quantize.activations import Recording
from skipstone.quantize.gptq import round_product
from skipstone.quantize.layout import Arrays, Layout
from skipstone.quantize.pack import Rounding, pack
from skipstone.quantize.scratch import scratch_file, spilled
from skipstone.quantize.smooth import Doubles
from skipstone.types import Progress

SEQUENCES, LENGTH = 24, 64
# The first position has a few huge activations, and every later one attends to it. So it counts as
# this many positions.
_FIRST_WEIGHT = 5
# An expert may see few tokens or none, and a few rows would pass for a pattern. So it starts as if
# it had seen this many at the first position, with the same power in every channel.
_EXPERT_PRIOR = 4.0
_SPILL_EVERY = 8  # Positions.
_SIZE = KVSize(SEQUENCES * LENGTH // _core.PAGE_TOKENS, LENGTH)


def calibrate(runtime: _core.Runtime, layout: Layout, progress: Progress) -> dict[str, Doubles]:
    """The model writes in q8 without smoothing, which is close enough and needs no more memory."""
    plan = layout.plan
    arrays = dict(pack(runtime, layout, {}, progress, "Reading"))
    observers = _observers(plan)
    backend = CpuBackend(runtime, layout, arrays, _SIZE, prefix_cache=False, observers=observers)
    for position, (_, hidden) in enumerate(_write(backend, layout, progress)):
        observers[plan.head.name].see(hidden)
        if position == 0:
            for observer in observers.values():
                observer.power[:] *= _FIRST_WEIGHT
    return {name: observer.power for name, observer in observers.items()}


def calibrate_head(
    runtime: _core.Runtime,
    target: Layout,
    target_arrays: Arrays,
    head: DrafterPlan,
    layout: Layout,
    progress: Progress,
) -> dict[str, Doubles]:
    """The target writes, and the head reads its states as it would to draft."""
    arrays = dict(pack(runtime, layout, {}, progress, "Reading")) | borrowed(layout, target_arrays)
    observers = _observers(head.plan)
    drafter = partial(NativeHead, runtime, head, layout, arrays, observers=observers)
    backend = CpuBackend(runtime, target, target_arrays, _SIZE, prefix_cache=False, drafter=drafter)
    assert backend.drafter
    for spans, _ in _write(backend, target, progress):
        if spans[0].start >= backend.drafter.first:
            hidden = backend.drafter.read(spans)
            observers[head.plan.head.name].see(hidden)
    return {name: observer.power for name, observer in observers.items()}


@contextmanager
def calibrated(
    runtime: _core.Runtime, layout: Layout, samples: sampling.Samples, progress: Progress
) -> Iterator[Rounding]:
    """Record every row that enters each product, and yield the rounding that rests on them."""
    plan = layout.plan
    with scratch_file() as file:
        recording = Recording(file, (p for p in plan.products if p.name in layout.codes))
        rough = Layout(layout.checkpoint, plan, "q8")
        observers = recording.observers
        with closing(scratch_backend(runtime, rough, progress, "Reading", observers)) as backend:
            texts = [list(opening) for opening in samples.openings]
            steps = continue_texts(backend, texts, samples.length, 0, progress, "Calibrating")
            for position, (_, hidden) in enumerate(steps):
                observers[plan.head.name].see(hidden)
                if position == 0:
                    recording.end_first_position()
                elif position % _SPILL_EVERY == 0:
                    recording.spill()
        recording.spill()
        yield partial(round_product, runtime, layout, recording)


def scratch_backend(
    runtime: _core.Runtime,
    layout: Layout,
    progress: Progress,
    stage: str,
    observers: Mapping[str, _core.Observer] | None = None,
) -> CpuBackend:
    """A model for calibration's sequences, which leaves nothing in the cache."""
    arrays = spilled(pack(runtime, layout, {}, progress, stage))
    size = KVSize(sampling.SEQUENCES * pages_for(sampling.LONGEST), sampling.LONGEST)
    return CpuBackend(runtime, layout, arrays, size, prefix_cache=False, observers=observers)


def continue_texts(
    backend: CpuBackend,
    texts: list[list[int]],
    length: int,
    seed: int,
    progress: Progress,
    stage: str,
) -> Iterator[tuple[list[Span], Floats]]:
    """Yield each position's spans, and what the model made of them. Short texts grow."""
    rules = [SamplingRule(temperature=1.0, seed=seed, choice=i) for i in range(len(texts))]
    states = [backend.state.create()[0] for _ in texts]
    for state in states:
        backend.state.reserve(state, length)
    for position in range(length):
        progress(stage, position, length)
        spans = [Span(s, position, [t[position]], 1) for s, t in zip(states, texts, strict=True)]
        hidden = backend.forward(spans).hidden
        yield spans, hidden
        if ended := [i for i, text in enumerate(texts) if len(text) == position + 1]:
            draws = [Draw(row, rules[i], texts[i], 1) for row, i in enumerate(ended)]
            tokens = backend.sampler.sample(backend.head(hidden[ended]), draws)
            for i, token in zip(ended, tokens, strict=True):
                texts[i].append(token)
    for state in states:
        backend.state.free(state)
    progress(stage, length, length)


def _observers(plan: Plan) -> dict[str, _core.Observer]:
    observers = {product.name: _core.Observer(product.source.width) for product in plan.products}
    for product in plan.products:
        if product.share != (1, 1):
            observers[product.name].power[:] = _EXPERT_PRIOR
    return observers


def _write(
    backend: CpuBackend, layout: Layout, progress: Progress
) -> Iterator[tuple[list[Span], Floats]]:
    texts = sampling.spread_openings(layout.checkpoint, backend.info.vocab_size, SEQUENCES)
    return continue_texts(backend, texts, LENGTH, 0, progress, "Calibrating")
