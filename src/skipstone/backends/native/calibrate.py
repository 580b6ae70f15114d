"""Measures what each product's input looks like, on text that the model writes itself.

So no data ships with Skipstone, and as the seed is fixed and the core is exact, every machine packs
the same bytes.
"""

import numpy as np

import skipstone._core as _core
from skipstone.backends.native.backend import NativeBackend
from skipstone.backends.native.memory import KVSize
from skipstone.backends.protocol import Draw, SamplingRule, Span
from skipstone.quantize.layout import Layout
from skipstone.quantize.pack import pack
from skipstone.quantize.smooth import Doubles
from skipstone.types import Progress

SEQUENCES, LENGTH = 24, 64
# The first position has a few huge activations, and every later one attends to it. So it counts as
# this many positions.
_FIRST_WEIGHT = 5


def calibrate(runtime: _core.Runtime, layout: Layout, progress: Progress) -> dict[str, Doubles]:
    """The model writes in q8 without smoothing, which is close enough and needs no more memory."""
    plan = layout.plan
    arrays = dict(pack(runtime, layout, {}, progress, "Reading"))
    powers = {product.name: np.zeros(product.source.width) for product in plan.products}
    size = KVSize(SEQUENCES * LENGTH // _core.PAGE_TOKENS, LENGTH)
    backend = NativeBackend(runtime, layout, arrays, size, prefix_cache=False, powers=powers)

    # Openings from all over the vocabulary lead into prose, code and other languages.
    texts = [[(2 * i + 1) * backend.vocab_size // (2 * SEQUENCES)] for i in range(SEQUENCES)]
    rules = [SamplingRule(temperature=1.0, choice=i) for i in range(SEQUENCES)]
    states = [backend.state.create()[0] for _ in texts]
    for state in states:
        backend.state.reserve(state, LENGTH)
    for position in range(LENGTH):
        progress("Calibrating", position, LENGTH)
        if position == 1:
            for power in powers.values():
                power *= _FIRST_WEIGHT
        spans = [Span(state, position, t[-1:], 1) for state, t in zip(states, texts, strict=True)]
        hidden = backend.forward(spans).hidden
        _core.add_power(hidden.view(np.uint8), _core.DType.f32, powers[plan.head.name])
        draws = [Draw(row, rules[row], text, 1) for row, text in enumerate(texts)]
        for text, token in zip(
            texts, backend.sampler.sample(backend.head(hidden), draws), strict=True
        ):
            text.append(token)
    progress("Calibrating", LENGTH, LENGTH)
    return powers
