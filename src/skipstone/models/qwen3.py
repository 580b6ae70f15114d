"""Qwen3: Llama with QK-norm, a norm on each head's query and key."""

from skipstone.checkpoint.config import Config
from skipstone.graph.values import Graph
from skipstone.models.blocks import GraphBuilder
from skipstone.models.qwen2 import qwen_windows


def qwen3(config: Config, max_model_len: int | None) -> Graph:
    config = config.with_defaults(head_dim=128, sliding_window=4096, max_position_embeddings=32_768)
    b = GraphBuilder(config, max_model_len, qk_norm=True)
    states = [x := b.embed()]
    for index, window in enumerate(qwen_windows(b)):
        layer = f"model.layers.{index}"
        x = x + b.attention(b.norm(x, f"{layer}.input_layernorm"), layer, window=window)
        x = x + b.mlp(b.norm(x, f"{layer}.post_attention_layernorm"), layer)
        states.append(x)
    return b.graph(states)
