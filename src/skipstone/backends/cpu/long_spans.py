"""Runs a pass whose spans are too long for the KV cache as several shorter ones."""

from collections.abc import Callable, Sequence

import numpy as np

from skipstone.backends.protocol import Floats, ForwardOutput
from skipstone.cache.store import Span


def forward_in_parts(
    forward: Callable[[Sequence[Span]], ForwardOutput], spans: Sequence[Span], max_rows: int
) -> ForwardOutput:
    """What `forward(spans)` would give. Each pass takes the next `max_rows` of every span."""
    hidden: list[list[Floats]] = [[] for _ in spans]
    taps: list[list[dict[int, Floats]]] = [[] for _ in spans]
    for offset in range(0, max(len(span.tokens) for span in spans), max_rows):
        parts = {
            i: _part(s, offset, max_rows) for i, s in enumerate(spans) if offset < len(s.tokens)
        }
        result = forward(list(parts.values()))
        row = output = 0
        for i, part in parts.items():
            end = row + len(part.tokens)
            hidden[i].append(result.hidden[output : output + part.outputs])
            taps[i].append({layer: rows[row:end] for layer, rows in result.taps.items()})
            row, output = end, output + part.outputs
    tapped = [part for parts in taps for part in parts]
    return ForwardOutput(
        np.concatenate([part for parts in hidden for part in parts]),
        {layer: np.concatenate([part[layer] for part in tapped]) for layer in tapped[0]},
    )


def _part(span: Span, offset: int, max_rows: int) -> Span:
    tokens = span.tokens[offset : offset + max_rows]
    later_rows = len(span.tokens) - offset - len(tokens)
    outputs = min(len(tokens), max(0, span.outputs - later_rows))
    return Span(span.state, span.start + offset, tokens, outputs)
