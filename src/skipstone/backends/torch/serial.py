"""The slow runner: one sequence at a time, through the model's own attention and cache.

The pages hold only token ids. A sequence's transformers cache is used if it has read exactly the
tokens before a span, and is otherwise rebuilt. So forks, truncation and a failed pass
are right for any kind of state, with no need to know what the state is.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from torch import Tensor

from skipstone._core import PAGE_TOKENS
from skipstone.backends.torch.attention import slot_mapping
from skipstone.backends.torch.model import TransformersModel
from skipstone.cache.pages import PagedStore
from skipstone.cache.store import Span, StateId

# How a model's cache can be continued: by many tokens at once, by one, or not at all.
Stride: TypeAlias = Literal["chunks", "tokens", "never"]

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
_MAX_CHUNK_TOKENS = 512  # Bounds the memory of plain attention's scores.


@dataclass
class _SequenceCache:
    tokens: list[int] = field(default_factory=list)
    kwargs: dict[str, Any] = field(default_factory=dict)  # The cache, as the model takes it.


class _TokenStore(PagedStore):
    def __init__(self, pages: int) -> None:
        tokens = self.tokens = np.zeros((pages, PAGE_TOKENS), np.int32)
        self.caches: dict[StateId, _SequenceCache] = {}

        def copy_page(source: int, target: int) -> None:
            tokens[target] = tokens[source]

        # A prefix cache hit would save nothing, and yet be reported as a saving.
        super().__init__(pages, PAGE_TOKENS, copy_page, prefix_cache=False)

    def fork(self, state: StateId) -> StateId:
        child = super().fork(state)
        if state in self.caches:
            with torch.inference_mode():
                self.caches[child] = copy.deepcopy(self.caches[state])
        return child

    def free(self, state: StateId) -> None:
        self.caches.pop(state, None)
        super().free(state)


class SerialRunner:
    def __init__(self, model: TransformersModel, pages: int, stride: Stride) -> None:
        self._model, self._stride = model, stride
        # What full attention would keep. The cache is the model's, so this is only a budget.
        self.bytes_per_token = 2 * max(1, model.num_layers) * model.hidden_size
        self.bytes_per_token *= model.dtype.itemsize
        self.resize(pages, prefix_cache=False)

    def resize(self, pages: int, prefix_cache: bool) -> None:
        self.state = _TokenStore(pages)

    def run(self, spans: Sequence[Span], taps: Sequence[int]) -> tuple[Tensor, dict[int, Tensor]]:
        parts = [part for span in spans for part in self._run_span(span, taps)]
        tapped = {tap: torch.cat([own[tap] for _, own in parts]) for tap in taps}
        return torch.cat([hidden for hidden, _ in parts]), tapped

    def close(self) -> None:
        self.state.caches.clear()

    def _run_span(self, span: Span, taps: Sequence[int]) -> list[tuple[Tensor, dict[int, Tensor]]]:
        store, end = self.state, span.start + len(span.tokens)
        slots, held = slot_mapping(store.pages(span.state), end), store.tokens.ravel()
        held[slots[span.start :]] = span.tokens
        tokens: list[int] = held[slots].tolist()
        cache = store.caches.pop(span.state, _SequenceCache())  # In case the model fails.
        if cache.tokens != tokens[: span.start]:
            cache = _SequenceCache()
        parts = []
        while (done := len(cache.tokens)) < end:
            stop = min(end, done + _MAX_CHUNK_TOKENS) if self._stride == "chunks" else end
            if done and self._stride == "tokens":
                stop = done + 1
            output, tapped = self._model.run(
                taps,
                input_ids=self._model.row(tokens[done:stop]),
                use_cache=self._stride != "never",
                **cache.kwargs,
            )
            name = next((name for name in _CACHE_NAMES if name in output), None)
            cache = _SequenceCache(tokens[:stop], {name: output[name]} if name else {})
            own = slice(max(0, span.start - done), None)
            parts.append((output[0][0, own], {tap: rows[own] for tap, rows in tapped.items()}))
        if self._stride != "never":
            store.caches[span.state] = cache
        return parts
