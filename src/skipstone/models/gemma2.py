"""Gemma 2: every other layer has a window, and attention's scores and the logits are capped."""

import math

from skipstone.checkpoint.config import Config
from skipstone.graph.values import Graph
from skipstone.models.blocks import GraphBuilder

_DEFAULTS = {
    "attn_logit_softcapping": 50,
    "final_logit_softcapping": 30,
    "head_dim": 256,
    "max_position_embeddings": 8192,
    "num_key_value_heads": 4,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}


def gemma2(config: Config, max_model_len: int | None) -> Graph:
    if config.flag("use_bidirectional_attention", False):
        raise config.error("use_bidirectional_attention", "must be false for a model that writes")
    b = GraphBuilder(config.with_defaults(**_DEFAULTS), max_model_len, norm_offset=1, gelu=True)
    scale = 1 / math.sqrt(config.number("query_pre_attn_scalar", 256))
    softcap = b.softcap("attn_logit_softcapping")

    states = [x := b.embed(scale=math.sqrt(b.hidden))]
    for index, window in enumerate(b.windows([i % 2 == 0 for i in range(b.layers)])):
        layer = f"model.layers.{index}"
        n = b.norm(x, f"{layer}.input_layernorm")
        update = b.attention(n, layer, window=window, scale=scale, softcap=softcap)
        x = x + b.norm(update, f"{layer}.post_attention_layernorm")
        update = b.mlp(b.norm(x, f"{layer}.pre_feedforward_layernorm"), layer)
        x = x + b.norm(update, f"{layer}.post_feedforward_layernorm")
        states.append(x)
    return b.graph(states, b.softcap("final_logit_softcapping"))
