"""A draft model or a head, on its target's threads and under its target's page numbers.

What it keeps for a position depends only on the tokens up to there, so it is shared, copied and
dropped with the target's page. It is computed only when a draft needs it: a drafter that is not
worth running costs next to nothing.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

import skipstone._core as _core
from skipstone.backends.cpu.memory import kv_shape
from skipstone.backends.cpu.program import build_linear, build_program
from skipstone.backends.cpu.sampler import CpuSampler
from skipstone.backends.protocol import Draw, Floats
from skipstone.cache.store import Span, StateId
from skipstone.models.drafter import DrafterPlan
from skipstone.quantize.layout import Arrays, Layout

_PAGE = _core.PAGE_TOKENS


def page_bytes(drafter: DrafterPlan) -> int:
    """What the drafter adds to each of the target's pages."""
    states = _PAGE * drafter.plan.head.source.width * 4 if drafter.taps else 0
    return _core.KVCache.page_bytes(*kv_shape(drafter.plan)) + states


def borrowed(drafter: Layout, target: Arrays) -> dict[str, NDArray[Any]]:
    """Only these, since the target's other arrays may have the same names as the drafter's."""
    lender = drafter.lender if drafter.plan.embedding.borrowed else None
    return {name: target[name] for name in lender.table_keys} if lender else {}


class NativeDrafter:
    """A `DraftNetwork` that is a model in its own right."""

    first = 0  # The first position that it has anything for.

    def __init__(
        self,
        runtime: _core.Runtime,
        drafter: DrafterPlan,
        layout: Layout,
        arrays: Arrays,
        *,
        page_count: int,
        pages: Callable[[StateId], list[int]],
        observers: Mapping[str, _core.Observer],
        head: _core.Linear | None = None,  # The target's, if the plan borrows it.
    ) -> None:
        plan, target = drafter.plan, drafter.target
        self.taps = drafter.taps
        self.weight_bytes, self.page_bytes = layout.nbytes, page_bytes(drafter)
        self.size = plan.multiply_adds / target.multiply_adds
        self._runtime, self._pages, self._sampler = runtime, pages, CpuSampler(runtime)
        self._kv = _core.KVCache(page_count, *kv_shape(plan))
        self._program = build_program(runtime, self._kv, layout, arrays, observers, plan.steps)
        self._head = head or build_linear(layout, arrays, plan.head)
        self._output = [plan.output.id]
        self._valid = np.zeros((page_count, _PAGE), bool)
        self._token_ids = drafter.token_ids
        self._columns = np.full(target.head.out.width, -1)  # Of each token, if it has one.
        self._columns[self._token_ids] = np.arange(len(self._token_ids))
        self._last_token = plan.embedding.shape[0] - 1
        # The sampler's noise goes by the target's token ids, so the logits are spread out to them.
        self._spread = np.full((0, target.head.out.width), -np.inf, np.float32)
        self._same_ids = np.array_equal(self._token_ids, np.arange(target.head.out.width))

    def copy_page(self, source: int, target: int) -> None:
        self._kv.copy_page(source, target)
        self._valid[target] = self._valid[source]

    def witness(self, spans: Sequence[Span], taps: Mapping[int, Floats]) -> None:
        """The target has run `spans`, so what was kept for their positions is out of date."""
        self._valid.reshape(-1)[self._slots(spans)] = False

    def known(self, state: StateId, computed: int) -> int:
        valid = self._valid[self._pages(state)].reshape(-1)[self.first : computed]
        return computed if valid.all() else self.first + int(valid.argmin())

    def read(self, spans: Sequence[Span]) -> Floats:
        hidden = self._run(spans, self._inputs(spans))
        settled = [replace(s, tokens=s.tokens[: len(s.tokens) - s.outputs]) for s in spans]
        self._valid.reshape(-1)[self._slots(settled)] = True
        return hidden

    def follow(self, spans: Sequence[Span], hidden: Floats) -> Floats:
        return self._run(spans, [])

    def logits(self, hidden: Floats) -> Floats:
        """Over its own vocabulary."""
        return self._head.apply(self._runtime, hidden, len(self._token_ids))

    def guess(self, hidden: Floats, draws: Sequence[Draw]) -> list[tuple[int, float]]:
        logits = spread = self.logits(hidden)
        if not self._same_ids:
            if len(self._spread) < len(logits):
                self._spread = np.full((len(logits), self._spread.shape[1]), -np.inf, np.float32)
            spread = self._spread
            for row, values in zip(spread, logits, strict=False):
                row[self._token_ids] = values
        tokens = self._sampler.sample(spread, draws)
        # A mask may leave only tokens that the drafter lacks.
        columns = self._columns[tokens].tolist()
        asked = [(draw.row, max(0, column), 0) for draw, column in zip(draws, columns, strict=True)]
        scores = _core.score(self._runtime, logits, asked)
        return [
            (token, score[0] if column >= 0 else -np.inf)
            for token, column, score in zip(tokens, columns, scores, strict=True)
        ]

    def _inputs(self, spans: Sequence[Span]) -> list[Floats]:
        return []

    def _run(self, spans: Sequence[Span], inputs: list[Floats]) -> Floats:
        last = self._last_token  # The target may have more padding in its vocabulary.
        listed = [
            ([min(token, last) for token in s.tokens], s.start, s.outputs, self._pages(s.state))
            for s in spans
        ]
        return self._program.run(listed, self._output, inputs)[0]

    def _slots(self, spans: Sequence[Span], back: int = 0) -> list[int]:
        """For each row, where the position `back` before it lies among all pages' positions."""
        slots = []
        for span in spans:
            pages, start = self._pages(span.state), span.start - back
            for position in range(start, start + len(span.tokens)):
                slots.append(pages[position // _PAGE] * _PAGE + position % _PAGE)
        return slots


class NativeHead(NativeDrafter):
    """A `DraftNetwork` that reads the target's states, of which each position keeps a digest."""

    first = 1

    def __init__(
        self,
        runtime: _core.Runtime,
        drafter: DrafterPlan,
        layout: Layout,
        arrays: Arrays,
        *,
        page_count: int,
        pages: Callable[[StateId], list[int]],
        observers: Mapping[str, _core.Observer],
        head: _core.Linear | None = None,
    ) -> None:
        super().__init__(
            runtime,
            drafter,
            layout,
            arrays,
            page_count=page_count,
            pages=pages,
            observers=observers,
            head=head,
        )
        plan = drafter.plan
        self._intake = build_program(runtime, self._kv, layout, arrays, observers, plan.intake)
        self._states = np.zeros((page_count * _PAGE, plan.head.source.width), np.float32)

    def copy_page(self, source: int, target: int) -> None:
        super().copy_page(source, target)
        by_page = self._states.reshape(len(self._valid), -1)
        by_page[target] = by_page[source]

    def witness(self, spans: Sequence[Span], taps: Mapping[int, Floats]) -> None:
        slots = self._slots(spans)
        self._valid.reshape(-1)[slots] = False
        listed = [(s.tokens, s.start, 0, self._pages(s.state)) for s in spans]
        self._states[slots] = self._intake.run(listed, [0], [taps[tap] for tap in self.taps])[0]

    def follow(self, spans: Sequence[Span], hidden: Floats) -> Floats:
        hidden = hidden.copy()
        # Each position reads the output of the one before, so they cannot share a pass.
        for step in range(max(len(span.tokens) for span in spans)):
            rows = [row for row, span in enumerate(spans) if step < len(span.tokens)]
            going = (spans[row] for row in rows)
            steps = [Span(s.state, s.start + step, [s.tokens[step]], 1) for s in going]
            hidden[rows] = self._run(steps, [hidden[rows]])
        return hidden

    def _inputs(self, spans: Sequence[Span]) -> list[Floats]:
        return [self._states[self._slots(spans, back=1)]]


class ShippedHead(NativeHead):
    """A head from the target's own checkpoint, which shares the target's packed output matrix."""

    def __init__(
        self,
        runtime: _core.Runtime,
        drafter: DrafterPlan,
        layout: Layout,
        arrays: Arrays,
        **rest: Any,
    ) -> None:
        super().__init__(runtime, drafter, layout, arrays, **rest)
        norm = drafter.target.head.norm
        assert norm is not None
        gain, self._eps = arrays[norm.weight.name][: norm.weight.size], norm.eps
        self._inverse_gain = np.divide(1, gain, out=np.zeros_like(gain), where=gain != 0)

    def logits(self, hidden: Floats) -> Floats:
        # That product has the target's last norm built in, so the norm is undone around it.
        plain = hidden * self._inverse_gain
        logits = super().logits(plain)
        logits *= np.sqrt(np.square(plain).mean(axis=1, keepdims=True) + self._eps)
        return logits
