"""The shapes and sizes of the core's KV cache and recurrent state cache for a plan."""

import skipstone._core as _core
from skipstone.errors import ModelError
from skipstone.graph.plan import Plan


def kv_shape(plan: Plan) -> tuple[list[tuple[int, int, int]], int]:
    """Each stored layer's KV heads, head dimension and window, and the bytes of one element."""
    layers = {op.layer: op.heads for op in plan.attention_ops}  # Several ops may read one layer.
    if (widest := max(heads.dim for heads in layers.values())) > _core.MAX_HEAD_DIM:
        raise ModelError(
            f"This model's attention heads are {widest} wide, and the most supported is "
            f"{_core.MAX_HEAD_DIM}. Choose another model."
        )
    shapes = [(layers[index].kv, layers[index].dim, 0) for index in range(len(layers))]
    return shapes, 1 if plan.kv_cache_dtype == "int8" else 2


def page_bytes(plan: Plan) -> int:
    return _core.KVCache.page_bytes(*kv_shape(plan))


def state_shape(plan: Plan) -> tuple[int, int, int, int, int]:
    """Recurrent layers, value heads, the key and value dimensions, and the convolution's width."""
    heads = plan.recurrent_ops[0].delta.heads
    return len(plan.recurrent_ops), heads.values, heads.key_dim, heads.value_dim, heads.conv_kernel


def slot_bytes(plan: Plan) -> int:
    return _core.StateCache.slot_bytes(*state_shape(plan)) if plan.recurrent_ops else 0
