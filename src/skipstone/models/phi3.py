"""Phi-3, Phi-3.5 and Phi-4: Llama with fused tensors, and sometimes a window or a partial RoPE."""

from skipstone.checkpoint.config import Config
from skipstone.graph.values import Graph
from skipstone.models.blocks import GraphBuilder, projection


def phi3(config: Config, max_model_len: int | None) -> Graph:
    config = config.with_defaults(rms_norm_eps=1e-5, max_position_embeddings=4096)
    b = GraphBuilder(config, max_model_len)
    states = [x := b.embed()]
    for index, window in enumerate(b.windows(["sliding_window" in config] * b.layers)):
        layer = f"model.layers.{index}"
        qkv = projection(f"{layer}.self_attn.qkv_proj", b.hidden, sum(b.qkv_widths))
        n = b.norm(x, f"{layer}.input_layernorm")
        x = x + b.attention(n, layer, qkv=qkv.split(*b.qkv_widths), window=window)
        n = b.norm(x, f"{layer}.post_attention_layernorm")
        x = x + b.fused_mlp(n, f"{layer}.mlp.gate_up_proj", f"{layer}.mlp.down_proj")
        states.append(x)
    return b.graph(states)
