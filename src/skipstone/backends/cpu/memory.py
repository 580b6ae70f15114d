"""Decides how much KV cache a model gets, and refuses a model that cannot fit."""

import logging
from dataclasses import dataclass

import skipstone._core as _core
from skipstone.errors import ConfigError, ModelError, OutOfMemoryError
from skipstone.graph.plan import Plan

_log = logging.getLogger("skipstone")

# Set aside for activations, logits and the server.
WORKING_BYTES = 200_000_000
# By default the cache takes half of the spare memory, up to this. It takes more only to hold one
# sequence of the full length.
DEFAULT_KV_BYTES = 4 * 2**30
# Recurrent states: one for each sequence that may run by default, and half as many for snapshots.
MOST_SLOTS = 96


@dataclass(frozen=True)
class KVSize:
    pages: int
    max_model_len: int  # One sequence this long fits in the pages.
    slots: int = MOST_SLOTS  # Only a model with recurrent layers has any.


def kv_shape(plan: Plan) -> tuple[int, int, int, int]:
    """Layers, KV heads, the width of a head and the bytes of one of its numbers."""
    heads = plan.attends[0].heads
    if heads.dim > _core.MAX_HEAD_DIM:
        raise ModelError(
            f"This model's attention heads are {heads.dim} wide, and the most supported is "
            f"{_core.MAX_HEAD_DIM}. Choose another model."
        )
    return len(plan.attends), heads.kv, heads.dim, 1 if plan.kv_cache_dtype == "int8" else 2


def page_bytes_of(plan: Plan) -> int:
    return _core.KVCache.page_bytes(*kv_shape(plan))


def state_shape(plan: Plan) -> tuple[int, int, int, int, int]:
    """Recurrent layers, their heads, the widths of a key and a value, and a convolution's taps."""
    heads = plan.recurs[0].delta.heads
    return len(plan.recurs), heads.values, heads.key_dim, heads.value_dim, heads.taps


def slot_bytes_of(plan: Plan) -> int:
    return _core.StateCache.slot_bytes(*state_shape(plan)) if plan.recurs else 0


def size_kv_cache(
    plan: Plan,
    weight_bytes: int,
    available_bytes: int,
    *,
    max_model_len: int | None = None,
    kv_cache_bytes: int | None = None,
    kv_cache_tokens: int | None = None,
    drafter_page_bytes: int = 0,
) -> KVSize:
    return fit_kv_cache(
        plan.context,
        page_bytes_of(plan) + drafter_page_bytes,
        weight_bytes,
        available_bytes,
        max_model_len=max_model_len,
        kv_cache_bytes=kv_cache_bytes,
        kv_cache_tokens=kv_cache_tokens,
        slot_bytes=slot_bytes_of(plan),
    )


def fit_kv_cache(
    context: int,
    page_bytes: int,
    weight_bytes: int,
    available_bytes: int,
    *,
    max_model_len: int | None,
    kv_cache_bytes: int | None,
    kv_cache_tokens: int | None,
    slot_bytes: int = 0,
) -> KVSize:
    """Honour what was asked for or raise; fit what was left open to the memory available."""
    if max_model_len and max_model_len > context:
        raise ConfigError(
            f"max_model_len is {max_model_len:,}, but this model was made for at most "
            f"{context:,} tokens. Lower it, or leave it out."
        )
    left = available_bytes - weight_bytes - WORKING_BYTES
    asked_bytes = pages_for(kv_cache_tokens or max_model_len or 1) * page_bytes
    slots = _count_slots(slot_bytes, left, kv_cache_bytes, asked_bytes)
    state_bytes = slots * slot_bytes
    spare = (left - state_bytes) // page_bytes
    if spare < 1:
        least = weight_bytes + WORKING_BYTES + state_bytes + page_bytes
        raise OutOfMemoryError(
            f"This model needs at least {_mb(least)}, but "
            f"only {_mb(available_bytes)} of memory is available. Free some, raise the container's "
            "limit, or choose a smaller model or quantization."
        )
    length = max_model_len or context
    needed = pages_for(length)
    if kv_cache_tokens:
        pages = pages_for(kv_cache_tokens)
    elif kv_cache_bytes:
        pages = max(0, kv_cache_bytes - state_bytes) // page_bytes
    else:
        usual = min(spare // 2, DEFAULT_KV_BYTES // page_bytes)
        pages = max(1, usual, needed if max_model_len else min(needed, spare * 4 // 5))
    tokens = pages * _core.PAGE_TOKENS
    if pages > spare:
        raise OutOfMemoryError(
            f"A KV cache of {tokens:,} tokens takes {_mb(pages * page_bytes)}, but only "
            f"{_mb(spare * page_bytes)} ({spare * _core.PAGE_TOKENS:,} tokens) is left beside the "
            "weights. Choose a smaller cache or max_model_len."
        )
    if pages < (needed if max_model_len else 1):
        raise ConfigError(
            f"The KV cache would hold {tokens:,} tokens, too few for one sequence of {length:,}, "
            f"which takes {_mb(needed * page_bytes + state_bytes)}. Enlarge the cache or lower "
            "max_model_len."
        )
    if tokens < length:
        _log.warning(
            "The KV cache holds %d tokens, so the context is limited to that, not %d.",
            tokens,
            length,
        )
    return KVSize(pages, min(length, tokens), slots)


def _count_slots(
    slot_bytes: int, left_bytes: int, cache_bytes: int | None, asked_bytes: int
) -> int:
    """Half of a cache given in bytes, or a quarter of what is left. Asked-for pages go first."""
    if not slot_bytes:
        return 0
    share = cache_bytes // 2 if cache_bytes else min(left_bytes // 4, DEFAULT_KV_BYTES)
    share = min(share, (cache_bytes or left_bytes) - asked_bytes)
    return max(1, min(share // slot_bytes, MOST_SLOTS))


def pages_for(tokens: int) -> int:
    return -(-tokens // _core.PAGE_TOKENS)


def _mb(nbytes: int) -> str:
    return f"{nbytes / 1e6:,.0f} MB"
