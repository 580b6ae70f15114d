"""The slow path: one sequence at a time, through the model's own attention and cache.

The pages hold only token ids. A sequence's cache is a memo of them: it is used if it has read
exactly the tokens before a span, and is otherwise made again. So forks, truncation and a failed
pass are right for any kind of state, with no need to know what the state is.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from torch import Tensor

from skipstone._core import PAGE_TOKENS
from skipstone.backends.torch.attention import slots_of
from skipstone.backends.torch.model import Decoder
from skipstone.cache.pages import PagedStore
from skipstone.cache.store import Span, StateId

# How a model's cache can be continued: by many tokens at once, by one, or not at all.
Stride: TypeAlias = Literal["chunks", "tokens", "never"]

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
_REPLAY_TOKENS = 512  # Bounds the memory of plain attention's scores.


@dataclass
class _Memo:
    tokens: list[int] = field(default_factory=list)
    cache: dict[str, Any] = field(default_factory=dict)  # As the model's keyword argument.


class _TokenStore(PagedStore):
    def __init__(self, pages: int) -> None:
        tokens = self.tokens = np.zeros((pages, PAGE_TOKENS), np.int32)
        self.memos: dict[StateId, _Memo] = {}

        def copy_page(source: int, target: int) -> None:
            tokens[target] = tokens[source]

        # A hit would save nothing, and be reported as a saving.
        super().__init__(pages, PAGE_TOKENS, copy_page, prefix_cache=False)

    def fork(self, state: StateId) -> StateId:
        twin = super().fork(state)
        if state in self.memos:
            with torch.inference_mode():
                self.memos[twin] = copy.deepcopy(self.memos[state])
        return twin

    def free(self, state: StateId) -> None:
        self.memos.pop(state, None)
        super().free(state)


class Serial:
    def __init__(self, decoder: Decoder, pages: int, stride: Stride) -> None:
        self._decoder, self._stride = decoder, stride
        # What full attention would keep. The cache is the model's, so this is only a budget.
        self.bytes_per_token = 2 * max(1, decoder.num_layers) * decoder.hidden_size
        self.bytes_per_token *= decoder.dtype.itemsize
        self.resize(pages, prefix_cache=False)

    def resize(self, pages: int, prefix_cache: bool) -> None:
        self.state = _TokenStore(pages)

    def run(self, spans: Sequence[Span], taps: Sequence[int]) -> tuple[Tensor, dict[int, Tensor]]:
        parts = [part for span in spans for part in self._run_span(span, taps)]
        tapped = {tap: torch.cat([own[tap] for _, own in parts]) for tap in taps}
        return torch.cat([hidden for hidden, _ in parts]), tapped

    def close(self) -> None:
        self.state.memos.clear()

    def _run_span(self, span: Span, taps: Sequence[int]) -> list[tuple[Tensor, dict[int, Tensor]]]:
        store, end = self.state, span.start + len(span.tokens)
        slots, held = slots_of(store.pages(span.state), end), store.tokens.ravel()
        held[slots[span.start :]] = span.tokens
        tokens: list[int] = held[slots].tolist()
        memo = store.memos.pop(span.state, _Memo())  # Out of the store, in case the model fails.
        if memo.tokens != tokens[: span.start]:
            memo = _Memo()
        parts = []
        while (done := len(memo.tokens)) < end:
            stop = min(end, done + _REPLAY_TOKENS) if self._stride == "chunks" else end
            if done and self._stride == "tokens":
                stop = done + 1
            output, tapped = self._decoder.run(
                taps,
                input_ids=self._decoder.row(tokens[done:stop]),
                use_cache=self._stride != "never",
                **memo.cache,
            )
            name = next((name for name in _CACHE_NAMES if name in output), None)
            memo = _Memo(tokens[:stop], {name: output[name]} if name else {})
            own = slice(max(0, span.start - done), None)
            parts.append((output[0][0, own], {tap: rows[own] for tap, rows in tapped.items()}))
        if self._stride != "never":
            store.memos[span.state] = memo
        return parts
