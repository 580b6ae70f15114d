"""A packed model on the native core."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial

import numpy as np

import skipstone._core as _core
from skipstone.backends.cpu.decoder import NativeDecoder
from skipstone.backends.cpu.drafter import NativeDrafter
from skipstone.backends.cpu.mapped import MappedFiles
from skipstone.backends.cpu.memory import KVSize, kv_shape, slot_bytes_of, state_shape
from skipstone.backends.cpu.program import build_linear, build_program
from skipstone.backends.cpu.sampler import CpuSampler
from skipstone.backends.protocol import Backend, BackendInfo, Draw, Floats, Pass
from skipstone.cache.pages import PagedStore
from skipstone.cache.recurrent import Recurrence, RecurrentStore
from skipstone.cache.store import Span
from skipstone.errors import OutOfMemoryError
from skipstone.quantize.layout import Arrays, Layout

_REPLAY_ROWS = 128  # In one pass.
# The one-call decoder keeps its buffer of logits, which a larger step would grow for little gain.
_DECODER_ROWS = 32


@dataclass(frozen=True)
class Cost:
    """The work that a model cannot avoid, to set against the machine's limits."""

    weight_bytes_per_step: int
    layer_macs_per_token: int
    head_macs_per_token: int
    attention_macs_per_pair: int  # For one token attending to one position, in all layers.


class CpuBackend(Backend):
    state: PagedStore
    sampler: CpuSampler
    drafter: NativeDrafter | None = None

    def __init__(
        self,
        runtime: _core.Runtime,
        layout: Layout,
        arrays: Arrays,
        size: KVSize,
        *,
        prefix_cache: bool = True,
        observers: Mapping[str, _core.Observer] | None = None,
        drafter: Callable[..., NativeDrafter] | None = None,
    ) -> None:
        plan, shape = layout.plan, kv_shape(layout.plan)
        copiers: list[Callable[[int, int], None]] = []
        paging = (size.pages, _core.PAGE_TOKENS, partial(_copy_page, copiers), prefix_cache)
        try:
            states = _core.StateCache(size.slots, *state_shape(plan)) if plan.recurs else None
            self.state = (
                RecurrentStore(
                    *paging,
                    slot_count=size.slots,
                    slot_bytes=slot_bytes_of(plan),
                    most_pending=_core.MOST_PENDING,
                    copy_slot=partial(states.copy, runtime),
                )
                if states
                else PagedStore(*paging)
            )
            kv = _core.KVCache(size.pages, *shape)
            if drafter:
                self.drafter = drafter(page_count=size.pages, pages=self.state.pages)
        except MemoryError as error:
            raise OutOfMemoryError(
                f"The system refused to set aside a KV cache of {size.pages * _core.PAGE_TOKENS:,} "
                "tokens. Choose a smaller one, or raise the limit on the process's address space."
            ) from error
        copiers += (holder.copy_page for holder in (kv, self.drafter) if holder)
        self._runtime = runtime
        self._files = MappedFiles(arrays)
        self._program = build_program(
            runtime, kv, layout, arrays, observers or {}, plan.steps, states
        )
        self._head = build_linear(layout, arrays, plan.head)
        self.sampler = CpuSampler(runtime)
        own = self.drafter
        page_bytes = _core.KVCache.page_bytes(*shape) + (own.page_bytes if own else 0)
        self.info = info = BackendInfo(
            name="native",
            device="cpu",
            isa=runtime.isa,
            threads=runtime.threads,
            quantization=layout.quantization,
            kv_cache_dtype=plan.kv_cache_dtype,
            vocab_size=plan.head.out.width,
            max_model_len=size.max_model_len,
            num_layers=plan.output.id,
            hidden_size=plan.output.source.width,
            weight_bytes=layout.nbytes + (own.weight_bytes if own else 0),
            kv_bytes_per_token=page_bytes // _core.PAGE_TOKENS,
            # Rolling back more rows than its journal holds would replay a recurrent state.
            max_draft_tokens=_core.MOST_PENDING if states else None,
            counts_ops=True,
        )
        self.decoder: NativeDecoder | None = None
        if not (own or states):  # These add Python's work to each pass.
            core = _core.Decoder(
                runtime, self._program, info.num_layers, self._head, info.vocab_size
            )
            self.decoder = NativeDecoder(core, self.state.pages, self._files)
        self.cost = Cost(
            layout.bytes_per_step,
            sum(product.multiply_adds for product in plan.products[:-1]),
            plan.head.multiply_adds,
            sum(2 * attend.out.width for attend in plan.attends),
        )

    def forward(self, spans: Sequence[Span], taps: Sequence[int] = ()) -> Pass:
        self._files.check()
        if isinstance(self.state, RecurrentStore):
            for span in spans:
                if gap := self.state.missing(span.state, span.start):
                    self._replay(gap)
        if self.drafter is None:
            return self._forward(spans, taps)
        result = self._forward(spans, [*taps, *self.drafter.taps])
        self.drafter.witness(spans, result.taps)
        return result

    def _forward(self, spans: Sequence[Span], taps: Sequence[int]) -> Pass:
        pages, last = self.state.pages, self.info.num_layers
        # The last layer runs for output rows only, so to tap it, all rows must be outputs.
        every_row = last in taps
        listed = [
            (s.tokens, s.start, len(s.tokens) if every_row else s.outputs, pages(s.state))
            for s in spans
        ]
        ids = list({last, *taps})
        with self._recurrences(spans) as recurrences:
            tapped = dict(zip(ids, self._program.run(listed, ids, (), recurrences), strict=True))
        if not every_row:
            return Pass(tapped.pop(last), tapped)
        ends = np.cumsum([len(span.tokens) for span in spans])
        rows = [r for s, end in zip(spans, ends, strict=True) for r in range(end - s.outputs, end)]
        return Pass(tapped[last][rows], tapped)

    def _replay(self, gap: Span) -> None:
        for at in range(0, len(gap.tokens), _REPLAY_ROWS):
            tokens = gap.tokens[at : at + _REPLAY_ROWS]
            self._forward([Span(gap.state, gap.start + at, tokens, 0)], ())

    def _recurrences(self, spans: Sequence[Span]) -> AbstractContextManager[Sequence[Recurrence]]:
        store = self.state
        return store.running(spans) if isinstance(store, RecurrentStore) else nullcontext(())

    def head(self, hidden: Floats) -> Floats:
        return self._head.apply(self._runtime, hidden, self.info.vocab_size)

    def decode(self, spans: Sequence[Span], draws: Sequence[Draw]) -> list[int]:
        if self.decoder and len(draws) <= _DECODER_ROWS:
            return self.decoder.decode(spans, draws)
        return super().decode(spans, draws)

    def ops_started(self) -> int:
        runtime: _core.Runtime | None = vars(self).get("_runtime")
        return runtime.pulse if runtime else 0

    def close(self) -> None:
        # The core's objects free their threads and memory with the last reference to them.
        for name in ("_program", "_head", "_runtime", "_files", "sampler"):
            vars(self).pop(name, None)
        self.drafter = self.decoder = None
        self.state = PagedStore(0, _core.PAGE_TOKENS, lambda _source, _target: None)


def _copy_page(copiers: Sequence[Callable[[int, int], None]], source: int, target: int) -> None:
    for copy in copiers:
        copy(source, target)
