"""Qwen2 and Qwen2.5: Llama with biases on Q, K and V, and a window in the later layers if asked."""

from skipstone.checkpoint.config import Config
from skipstone.graph.values import Graph
from skipstone.models.blocks import GraphBuilder


def qwen2(config: Config, max_model_len: int | None) -> Graph:
    config = config.with_defaults(sliding_window=4096, max_position_embeddings=32_768)
    b = GraphBuilder(config, max_model_len)
    states = [x := b.embed()]
    for index, window in enumerate(qwen_windows(b)):
        layer = f"model.layers.{index}"
        n = b.norm(x, f"{layer}.input_layernorm")
        x = x + b.attention(n, layer, qkv=b.qkv(layer, biased=True), window=window)
        x = x + b.mlp(b.norm(x, f"{layer}.post_attention_layernorm"), layer)
        states.append(x)
    return b.graph(states)


def qwen_windows(b: GraphBuilder) -> list[int]:
    """Published configs name a window, and then switch it off."""
    if not b.config.flag("use_sliding_window", False) or "sliding_window" not in b.config:
        return [0] * b.layers
    first = b.config.count("max_window_layers", 28)
    return b.windows([index >= first for index in range(b.layers)])
