"""Requests that return hidden states, and those states as arrays."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from skipstone.backends.protocol import Floats
from skipstone.engine.events import ProbeRows
from skipstone.errors import RequestError
from skipstone.types import Probe, Request


def choose_layers(given: Iterable[int] | None, num_layers: int) -> tuple[int, ...]:
    """Id i is the residual stream entering layer i, and `num_layers` the last layer's output."""
    if given is None:  # EAGLE-3's three inputs and its target.
        return min(2, num_layers), num_layers // 2, max(0, num_layers - 3), num_layers
    try:
        layers = tuple(map(operator.index, given))
    except TypeError:
        layers = ()
    if not layers or not all(0 <= layer <= num_layers for layer in layers):
        raise RequestError(
            f"The layers must be a list of ids from 0 to {num_layers}, not {given!r:.80}.", "layers"
        )
    return layers


def with_probe(request: Request, layers: tuple[int, ...]) -> Request:
    return replace(request, probe=Probe(layers=layers))


def stack_layers(part: ProbeRows, layers: Sequence[int]) -> Floats:
    """One forward pass's hidden states, as [rows, layers, hidden]."""
    return np.stack([part.hidden[layer] for layer in layers], axis=1)


def concat_states(parts: Sequence[ProbeRows], layers: Sequence[int]) -> Floats:
    """A whole request's hidden states, as [tokens, layers, hidden]."""
    return np.concatenate([stack_layers(part, layers) for part in parts])
