"""Decides how much KV cache a model gets on any back end, and refuses a model that cannot fit."""

import logging
from dataclasses import dataclass

from skipstone._core import PAGE_TOKENS
from skipstone.errors import ConfigError, OutOfMemoryError
from skipstone.load_options import LoadOptions

_log = logging.getLogger("skipstone")

# Set aside for activations, logits and the server.
WORKING_BYTES = 200_000_000
# By default the cache takes half of the spare memory, up to this. It takes more only to hold one
# sequence of the full length.
DEFAULT_KV_BYTES = 4 * 2**30
# Recurrent states: one for each sequence that may run by default, and half as many for snapshots.
_MAX_SLOTS = 96


@dataclass(frozen=True)
class MemoryEstimate:
    """What a model will take, worked out before it is loaded."""

    weight_bytes: int
    kv_bytes: int  # The size that the options ask for, or else that of one full-length sequence.
    exact: bool = True  # If not, only loading the model shows what a given context takes.


@dataclass(frozen=True)
class KVCacheSize:
    pages: int
    max_model_len: int  # One sequence this long fits in the pages.
    slots: int = _MAX_SLOTS  # For recurrent states. Ignored for a model that has none.


def size_kv_cache(
    options: LoadOptions,
    *,
    context: int,
    weight_bytes: int,
    available_bytes: int,
    page_bytes: int,
    slot_bytes: int = 0,
) -> KVCacheSize:
    """Honour the sizes in `options` or raise; fit those left open to the memory available."""
    max_model_len = options.max_model_len
    if max_model_len and max_model_len > context:
        raise ConfigError(
            f"max_model_len is {max_model_len:,}, but this model was made for at most "
            f"{context:,} tokens. Lower it, or leave it out."
        )
    left_bytes = available_bytes - weight_bytes - WORKING_BYTES
    slots = _count_slots(options, left_bytes, page_bytes, slot_bytes) if slot_bytes else 0
    state_bytes = slots * slot_bytes
    spare_pages = (left_bytes - state_bytes) // page_bytes
    if spare_pages < 1:
        min_bytes = weight_bytes + WORKING_BYTES + state_bytes + page_bytes
        raise OutOfMemoryError(
            f"This model needs at least {_mb(min_bytes)}, but "
            f"only {_mb(available_bytes)} of memory is available. Free some, raise the container's "
            "limit, or choose a smaller model or quantization."
        )
    length = max_model_len or context
    needed = pages_for(length)
    if options.kv_cache_tokens:
        pages = pages_for(options.kv_cache_tokens)
    elif options.kv_cache_bytes:
        pages = max(0, options.kv_cache_bytes - state_bytes) // page_bytes
    else:
        default = min(spare_pages // 2, DEFAULT_KV_BYTES // page_bytes)
        pages = max(1, default, needed if max_model_len else min(needed, spare_pages * 4 // 5))
    tokens = pages * PAGE_TOKENS
    if pages > spare_pages:
        raise OutOfMemoryError(
            f"A KV cache of {tokens:,} tokens takes {_mb(pages * page_bytes)}, but only "
            f"{_mb(spare_pages * page_bytes)} ({spare_pages * PAGE_TOKENS:,} tokens) is left "
            "beside the weights. Choose a smaller cache or max_model_len."
        )
    if pages < (needed if max_model_len else 1):
        raise ConfigError(
            f"The KV cache would hold {tokens:,} tokens, too few for one sequence of {length:,}, "
            f"which takes {_mb(needed * page_bytes + state_bytes)}. Enlarge the cache or lower "
            "max_model_len."
        )
    if tokens < length:
        message = "The KV cache holds %d tokens, so the context is limited to that, not %d."
        _log.warning(message, tokens, length)
    return KVCacheSize(pages, min(length, tokens), slots)


def _count_slots(options: LoadOptions, left_bytes: int, page_bytes: int, slot_bytes: int) -> int:
    """Slots get half of `kv_cache_bytes`, or a quarter of what is left, after requested pages."""
    cache_bytes = options.kv_cache_bytes
    asked_bytes = pages_for(options.kv_cache_tokens or options.max_model_len or 1) * page_bytes
    share = cache_bytes // 2 if cache_bytes else min(left_bytes // 4, DEFAULT_KV_BYTES)
    share = min(share, (cache_bytes or left_bytes) - asked_bytes)
    return max(1, min(share // slot_bytes, _MAX_SLOTS))


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def _mb(nbytes: int) -> str:
    return f"{nbytes / 1e6:,.0f} MB"
