"""Qwen2 and Qwen2.5: Llama with biases on Q, K and V, and a window in the later layers if asked."""

from skipstone.checkpoint.config import Config
from skipstone.graph.values import Graph
from skipstone.models.blocks import GraphBuilder


def qwen2(config: Config, max_model_len: int | None) -> Graph:
    config = config.with_defaults(sliding_window=4096, max_position_embeddings=32_768)
    d = GraphBuilder(config, max_model_len)
    states = [x := d.embed()]
    for index, window in enumerate(qwen_windows(d)):
        layer = f"model.layers.{index}"
        n = d.norm(x, f"{layer}.input_layernorm")
        x = x + d.attention(n, layer, qkv=d.qkv(layer, biased=True), window=window)
        x = x + d.mlp(d.norm(x, f"{layer}.post_attention_layernorm"), layer)
        states.append(x)
    return d.graph(states)


def qwen_windows(d: GraphBuilder) -> list[int]:
    """Published configs name a window, and then switch it off."""
    if not d.config.flag("use_sliding_window", False) or "sliding_window" not in d.config:
        return [0] * d.layers
    first = d.config.count("max_window_layers", 28)
    return d.windows([index >= first for index in range(d.layers)])
