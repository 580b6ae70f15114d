"""Gemma 3: most layers see a short window, with a RoPE of their own, and every update is normed."""

import math
from dataclasses import replace

from skipstone.checkpoint.config import Config
from skipstone.graph.values import Graph, ImageAttention
from skipstone.models.blocks import FULL, SLIDING, GraphBuilder
from skipstone.models.rope import read_rope

# The published multimodal configs list only what differs from these.
_DEFAULTS = {
    "vocab_size": 262_208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}


def gemma3(config: Config, max_model_len: int | None) -> Graph:
    config = config.with_defaults(**_DEFAULTS)
    _check(config)
    full = _with_rope(config, FULL, config.number("rope_theta", 1e6))
    local = _with_rope(config, SLIDING, config.number("rope_local_base_freq", 1e4))
    b = GraphBuilder(full, max_model_len, qk_norm=True, norm_offset=1, gelu=True)
    local_rope = read_rope(local.replaced(rope_scaling=None), b.heads.dim, max_model_len)
    scale = 1 / math.sqrt(config.number("query_pre_attn_scalar", 256))
    period = config.size("sliding_window_pattern", 6)

    states = [x := b.embed(scale=math.sqrt(b.hidden))]
    for index, window in enumerate(b.windows([(i + 1) % period > 0 for i in range(b.layers)])):
        layer, rope = f"model.layers.{index}", local_rope if window else b.rope
        n = b.norm(x, f"{layer}.input_layernorm")
        update = b.attention(n, layer, rope=rope, window=window, scale=scale)
        x = x + b.norm(update, f"{layer}.post_attention_layernorm")
        update = b.mlp(b.norm(x, f"{layer}.pre_feedforward_layernorm"), layer)
        x = x + b.norm(update, f"{layer}.post_feedforward_layernorm")
        states.append(x)
    return replace(b.graph(states), images=ImageAttention(bidirectional=True))


def _with_rope(config: Config, kind: str, base: float) -> Config:
    """Newer files keep the settings of each kind of layer apart, under rope_parameters."""
    own = config.section("rope_parameters").section(kind).with_defaults(rope_theta=base)
    return config.replaced(rope_parameters=own, rope_theta=None)


def _check(config: Config) -> None:
    for key in ("attn_logit_softcapping", "final_logit_softcapping"):
        if key in config:
            raise config.error(key, "must be null, as it is in Gemma 3")
    if config.flag("use_bidirectional_attention", False):
        raise config.error("use_bidirectional_attention", "must be false for a model that writes")
