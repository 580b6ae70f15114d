"""The shapes and sizes of the core's KV cache and recurrent state cache for a plan."""

import skipstone._core as _core
from skipstone.errors import ModelError
from skipstone.graph.plan import Plan


def kv_shape(plan: Plan) -> tuple[int, int, int, int]:
    """Attention layers, KV heads, the head dimension, and the bytes of one element."""
    heads = plan.attention_ops[0].heads
    if heads.dim > _core.MAX_HEAD_DIM:
        raise ModelError(
            f"This model's attention heads are {heads.dim} wide, and the most supported is "
            f"{_core.MAX_HEAD_DIM}. Choose another model."
        )
    return len(plan.attention_ops), heads.kv, heads.dim, 1 if plan.kv_cache_dtype == "int8" else 2


def page_bytes(plan: Plan) -> int:
    return _core.KVCache.page_bytes(*kv_shape(plan))


def state_shape(plan: Plan) -> tuple[int, int, int, int, int]:
    """Recurrent layers, value heads, the key and value dimensions, and the convolution's width."""
    heads = plan.recurrent_ops[0].delta.heads
    return len(plan.recurrent_ops), heads.values, heads.key_dim, heads.value_dim, heads.conv_kernel


def slot_bytes(plan: Plan) -> int:
    return _core.StateCache.slot_bytes(*state_shape(plan)) if plan.recurrent_ops else 0
