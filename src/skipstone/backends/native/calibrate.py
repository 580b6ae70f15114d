"""Measures what each product's input looks like, on text that the model writes itself.

So no data ships with Skipstone, and as the seed is fixed and the core is exact, every machine packs
the same bytes.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

import skipstone._core as _core
from skipstone.backends.native.backend import NativeBackend
from skipstone.backends.native.drafter import NativeHead, borrowed
from skipstone.backends.native.memory import KVSize
from skipstone.backends.protocol import Draw, Floats, SamplingRule, Span
from skipstone.models.drafter import DrafterPlan
from skipstone.models.plan import Plan
from skipstone.quantize.layout import Arrays, Layout
from skipstone.quantize.pack import pack
from skipstone.quantize.smooth import Doubles
from skipstone.types import Progress

SEQUENCES, LENGTH = 24, 64
# The first position has a few huge activations, and every later one attends to it. So it counts as
# this many positions.
_FIRST_WEIGHT = 5
# An expert may see few tokens or none, and a few rows would pass for a pattern. So it starts as if
# it had seen this many at the first position, with the same power in every channel.
_EXPERT_PRIOR = 4.0
_SIZE = KVSize(SEQUENCES * LENGTH // _core.PAGE_TOKENS, LENGTH)


def calibrate(runtime: _core.Runtime, layout: Layout, progress: Progress) -> dict[str, Doubles]:
    """The model writes in q8 without smoothing, which is close enough and needs no more memory."""
    plan = layout.plan
    arrays = dict(pack(runtime, layout, {}, progress, "Reading"))
    powers = _no_powers(plan)
    backend = NativeBackend(runtime, layout, arrays, _SIZE, prefix_cache=False, powers=powers)
    for position, (_, hidden) in enumerate(_write(backend, progress)):
        _core.add_power(hidden.view(np.uint8), _core.DType.f32, powers[plan.head.name])
        if position == 0:
            for power in powers.values():
                power *= _FIRST_WEIGHT
    return powers


def calibrate_head(
    runtime: _core.Runtime,
    target: Layout,
    target_arrays: Arrays,
    head: DrafterPlan,
    layout: Layout,
    progress: Progress,
) -> dict[str, Doubles]:
    """The target writes, and the head reads its states as it would to draft."""
    arrays = dict(pack(runtime, layout, {}, progress, "Reading")) | borrowed(head, target_arrays)
    powers = _no_powers(head.plan)
    drafter = partial(NativeHead, runtime, head, layout, arrays, powers=powers)
    backend = NativeBackend(
        runtime, target, target_arrays, _SIZE, prefix_cache=False, drafter=drafter
    )
    assert backend.drafter
    for spans, _ in _write(backend, progress):
        if spans[0].start >= backend.drafter.first:
            hidden = backend.drafter.read(spans)
            _core.add_power(hidden.view(np.uint8), _core.DType.f32, powers[head.plan.head.name])
    return powers


def _no_powers(plan: Plan) -> dict[str, Doubles]:
    return {
        product.name: np.full(
            product.source.width, 0.0 if product.share == (1, 1) else _EXPERT_PRIOR
        )
        for product in plan.products
    }


def _write(backend: NativeBackend, progress: Progress) -> Iterator[tuple[list[Span], Floats]]:
    """Yield each position's spans, and what the model made of them."""
    # Openings from all over the vocabulary lead into prose, code and other languages.
    texts = [[(2 * i + 1) * backend.vocab_size // (2 * SEQUENCES)] for i in range(SEQUENCES)]
    rules = [SamplingRule(temperature=1.0, choice=i) for i in range(SEQUENCES)]
    states = [backend.state.create()[0] for _ in texts]
    for state in states:
        backend.state.reserve(state, LENGTH)
    for position in range(LENGTH):
        progress("Calibrating", position, LENGTH)
        spans = [Span(state, position, t[-1:], 1) for state, t in zip(states, texts, strict=True)]
        hidden = backend.forward(spans).hidden
        yield spans, hidden
        draws = [Draw(row, rules[row], text, 1) for row, text in enumerate(texts)]
        for text, token in zip(
            texts, backend.sampler.sample(backend.head(hidden), draws), strict=True
        ):
            text.append(token)
    progress("Calibrating", LENGTH, LENGTH)
