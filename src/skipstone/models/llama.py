"""The Llama architecture: Llama 2 and 3, SmolLM2, TinyLlama and their fine-tunes."""

from skipstone.checkpoint.config import Config
from skipstone.graph.values import Graph
from skipstone.models.blocks import GraphBuilder


def llama(config: Config, max_model_len: int | None) -> Graph:
    d = GraphBuilder(config, max_model_len)
    states = [x := d.embed()]
    for index in range(d.layers):
        layer = f"model.layers.{index}"
        x = x + d.attention(d.norm(x, f"{layer}.input_layernorm"), layer)
        x = x + d.mlp(d.norm(x, f"{layer}.post_attention_layernorm"), layer)
        states.append(x)
    return d.graph(states)
