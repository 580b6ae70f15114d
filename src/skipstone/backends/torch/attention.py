"""Paged attention, for a pass that is one row of many sequences' tokens.

A model hands each layer's queries, keys and values to transformers' attention interface, and
describes its mask as a function of two positions. Here the keys and values go into the pages, and
the function is applied to each sequence's own positions. So windows need no code of their own.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

from skipstone._core import PAGE_TOKENS
from skipstone.cache.store import Span, StateId

NAME = "skipstone"
# Spans of one length attend in one call, padded to the longest context. These bound the padding,
# and the keys that are gathered at once.
_MIN_BUCKET, _MAX_GATHERED = 256, 8192
# What models pass that has no bearing on the result. Any other argument rules batching out.
_IGNORED = {"dropout", "deterministic", "is_causal", "sliding_window", "position_ids", "use_cache"}
_IGNORED |= {"cache_position", "output_attentions", "output_hidden_states", "output_router_logits"}
_IGNORED |= {"return_dict"}

_Indices = NDArray[np.int64]


class UnbatchableError(Exception):
    """The model attends in some way that this file does not know."""


@dataclass(frozen=True, eq=False)
class MaskRule:
    """What a model is given in place of its attention mask."""

    allows: Callable[..., Tensor]  # Of the batch row, the head, a query's position and a key's.


@dataclass(frozen=True)
class _SpanGroup:
    """Spans with the same number of tokens, as the layers that share one mask rule see them."""

    count: int
    rows: Tensor | None  # Of the pass; None for all, in order.
    slots: Tensor | slice  # Of the keys, span after span. A slice needs no copy.
    mask: Tensor | None  # [spans, 1, queries, keys], to add to the scores.


@dataclass
class _Step:
    spans: Sequence[Span]
    slots: list[_Indices]  # For each span, where each position up to its last is stored.
    written: Tensor
    calls: int = 0
    groups: dict[MaskRule, list[_SpanGroup]] = field(default_factory=dict)


class PagedAttention:
    def __init__(self, device: torch.device, pages: int) -> None:
        self._device, self._slots = device, pages * PAGE_TOKENS
        # For each call in a pass, [slots, KV heads, key and value]. The first pass shows the sizes.
        self.layers: list[Tensor] = []
        self._step: _Step | None = None

    def resize(self, pages: int) -> None:
        """Forgets what the pages held."""
        self._slots = pages * PAGE_TOKENS
        self.layers = [self._empty(layer) for layer in self.layers]

    def copy_page(self, source: int, target: int) -> None:
        for layer in self.layers:
            pages = layer.unflatten(0, (-1, PAGE_TOKENS))  # type: ignore[no-untyped-call]
            pages[target] = pages[source]

    def begin(self, spans: Sequence[Span], pages: Callable[[StateId], list[int]]) -> None:
        slots = [slot_mapping(pages(s.state), s.start + len(s.tokens)) for s in spans]
        written = np.concatenate([own[s.start :] for s, own in zip(spans, slots, strict=True)])
        self._step = _Step(spans, slots, self._tensor(written))

    def attend(
        self,
        query: Tensor,  # [1, heads, rows, width], as are the next two.
        key: Tensor,
        value: Tensor,
        attention_mask: object,
        scaling: float | None = None,
        softcap: float | None = None,
        s_aux: Tensor | None = None,  # For each head, the logit of its attention sink.
        **others: object,
    ) -> tuple[Tensor, None]:
        step, rule = self._step, attention_mask
        if step is None or not isinstance(rule, MaskRule):
            raise UnbatchableError("it makes its own attention mask")
        for name in others.keys() - _IGNORED:
            if others[name] is not None:
                raise UnbatchableError(f"its attention takes `{name}`")
        fresh = torch.cat((key, value), -1)[0].transpose(0, 1)
        if step.calls == len(self.layers):
            self.layers.append(self._empty(fresh))
        stored = self.layers[step.calls]
        step.calls += 1
        stored.index_copy_(0, step.written, fresh)

        if rule not in step.groups:
            step.groups[rule] = [self._group(step, rule, m) for m in _group_spans(step.spans)]
        _, heads, rows, width = query.shape
        scale = width**-0.5 if scaling is None else scaling
        queries, out = query[0].transpose(0, 1), None
        for group in step.groups[rule]:
            slots = group.slots
            held = stored[slots] if isinstance(slots, slice) else stored.index_select(0, slots)
            held = held.view(group.count, -1, *stored.shape[1:]).transpose(1, 2)
            own = queries if group.rows is None else queries.index_select(0, group.rows)
            own = own.view(group.count, -1, heads, width)
            keys, values = held.split_with_sizes((width, value.shape[-1]), -1)
            if softcap is None and s_aux is None:
                attended = _sdpa(own, keys, values, group.mask, scale)
            else:
                attended = _eager_attention(own, keys, values, group.mask, scale, softcap, s_aux)
            if group.rows is None:
                return attended.reshape(1, rows, heads, -1).contiguous(), None
            if out is None:
                out = query.new_empty(1, rows, heads, value.shape[-1])
            out.index_copy_(1, group.rows, attended.reshape(1, len(group.rows), heads, -1))
        assert out is not None
        return out, None

    def _group(self, step: _Step, rule: MaskRule, members: Sequence[int]) -> _SpanGroup:
        length = len(step.spans[members[0]].tokens)
        offsets = np.arange(length)
        positions = np.array([step.spans[at].start for at in members])[:, None] + offsets
        keys = np.arange(positions.max() + 1)
        zero = self._tensor(np.zeros((1, 1, 1, 1), np.int64))
        q_pos = self._tensor(positions[:, None, :, None])
        k_pos = self._tensor(keys[None, None, None])
        allowed = rule.allows(zero, zero, q_pos, k_pos).expand(len(members), 1, length, len(keys))
        if (allowed & (k_pos > q_pos)).any():
            raise UnbatchableError("its tokens attend to later ones")
        first = int(allowed.flatten(0, 2).any(0).byte().argmax())  # Where the windows start.
        allowed, keys = allowed[..., first:], keys[first:]
        mask = None
        if not allowed.all():
            mask = torch.zeros_like(allowed, dtype=self.layers[0].dtype)
            mask.masked_fill_(~allowed, -torch.inf)
        # Padding repeats a span's own last key. Another's might hold NaN, which no mask removes.
        slots = np.concatenate([step.slots[at].take(keys, mode="clip") for at in members])
        in_order = len(members) == 1 and (np.diff(slots) == 1).all()
        rows = None
        if len(members) < len(step.spans):
            firsts = np.cumsum([0, *(len(span.tokens) for span in step.spans)])
            rows = self._tensor((firsts[list(members), None] + offsets).ravel())
        where = slice(int(slots[0]), int(slots[-1]) + 1) if in_order else self._tensor(slots)
        return _SpanGroup(len(members), rows, where, mask)

    def _empty(self, like: Tensor) -> Tensor:
        # Not zeroed, so that on a CPU a page takes memory only once it is written.
        return like.new_empty(self._slots, *like.shape[1:])

    def _tensor(self, indices: _Indices) -> Tensor:
        return torch.from_numpy(indices).to(self._device)


def slot_mapping(table: Sequence[int], length: int) -> _Indices:
    """Where a sequence with this page table stores each of its first positions."""
    starts = np.array(table, np.int64)[:, None] * PAGE_TOKENS
    return (starts + np.arange(PAGE_TOKENS)).ravel()[:length]


def _group_spans(spans: Sequence[Span]) -> list[list[int]]:
    alike = defaultdict(list)
    for at, span in enumerate(spans):
        end = max(span.start + len(span.tokens), _MIN_BUCKET)
        alike[len(span.tokens), 1 << (end - 1).bit_length()].append(at)
    groups = []
    for (_, bucket), members in alike.items():
        size = max(1, _MAX_GATHERED // bucket)
        groups += [members[at : at + size] for at in range(0, len(members), size)]
    return groups


def _sdpa(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float
) -> Tensor:
    """Queries and the result are [spans, tokens, heads, width]; keys have heads before tokens."""
    spans, tokens, _, width = queries.shape
    if tokens == 1:  # The query heads of a KV head stand in for tokens, and read its keys once.
        folded = queries.view(spans, keys.shape[1], -1, width)
        return scaled_dot_product_attention(folded, keys, values, mask, scale=scale)
    return scaled_dot_product_attention(
        queries.transpose(1, 2), keys, values, mask, scale=scale, enable_gqa=True
    ).transpose(1, 2)


def _eager_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    scale: float,
    cap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """As `_sdpa`, with the soft cap and the sinks that torch's kernel lacks."""
    spans, tokens, heads, width = queries.shape
    folded = queries.transpose(1, 2).reshape(spans, keys.shape[1], -1, width)
    scores = (folded.float() @ keys.float().mT).view(spans, heads, tokens, -1) * scale
    if cap is not None:
        scores = torch.tanh(scores / cap) * cap
    if mask is not None:
        scores += mask
    total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        total = torch.logaddexp(total, sinks.float().view(heads, 1, 1))
    weights = (scores - total).exp().to(values.dtype).view(*folded.shape[:3], -1)
    return (weights @ values).view(spans, heads, tokens, -1).transpose(1, 2)


def _attend(module: Any, *args: Any, **named: Any) -> Any:
    return module.paged_attention.attend(*args, **named)


def _make_mask(mask_function: Callable[..., Tensor], use_vmap: bool = False, **_: Any) -> MaskRule:
    if use_vmap:  # Such a function may look things up by row, not by position.
        raise UnbatchableError("it makes its own attention mask")
    return MaskRule(mask_function)


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, _make_mask)
