"""The Llama architecture: Llama 2 and 3, SmolLM2, TinyLlama and their fine-tunes."""

from skipstone.checkpoint.config import Config
from skipstone.graph.values import Graph
from skipstone.models.blocks import GraphBuilder


def llama(config: Config, max_model_len: int | None) -> Graph:
    b = GraphBuilder(config, max_model_len)
    states = [x := b.embed()]
    for index in range(b.layers):
        layer = f"model.layers.{index}"
        x = x + b.attention(b.norm(x, f"{layer}.input_layernorm"), layer)
        x = x + b.mlp(b.norm(x, f"{layer}.post_attention_layernorm"), layer)
        states.append(x)
    return b.graph(states)
