"""Mistral and Ministral: Llama with a sliding window, in every layer or in those listed."""

from dataclasses import replace

from skipstone.checkpoint.config import Config
from skipstone.graph.values import Graph
from skipstone.models.blocks import GraphBuilder


def mistral(config: Config, max_model_len: int | None) -> Graph:
    config = config.with_defaults(
        num_key_value_heads=8, sliding_window=4096, max_position_embeddings=131_072
    )
    b = GraphBuilder(config, max_model_len)
    states = [x := b.embed()]
    for index, window in enumerate(b.windows(["sliding_window" in config] * b.layers)):
        layer = f"model.layers.{index}"
        x = x + b.attention(b.norm(x, f"{layer}.input_layernorm"), layer, window=window)
        x = x + b.mlp(b.norm(x, f"{layer}.post_attention_layernorm"), layer)
        states.append(x)
    return b.graph(states)


def ministral3(config: Config, max_model_len: int | None) -> Graph:
    """Served only up to its trained length, past which it would scale queries by position."""
    config = config.with_defaults(
        head_dim=128, sliding_window=None, rms_norm_eps=1e-5, max_position_embeddings=262_144
    )
    graph = mistral(config, max_model_len)
    rope = config.section("rope_scaling") or config.section("rope_parameters")
    return replace(graph, context=min(graph.context, rope.size("original_max_position_embeddings")))
