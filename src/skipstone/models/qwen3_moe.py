"""Qwen3's mixture of experts: Qwen3, with a router and many small MLPs in place of most MLPs."""

from skipstone.checkpoint.config import Config
from skipstone.graph.values import Graph, Moe, Value
from skipstone.models.blocks import GraphBuilder, linear
from skipstone.models.experts import count_experts, read_experts, read_top_k


def qwen3_moe(config: Config, max_model_len: int | None) -> Graph:
    config = config.with_defaults(max_position_embeddings=32_768, sliding_window=4096)
    b = GraphBuilder(config, max_model_len, qk_norm=True)
    slides = config.flag("use_sliding_window", False) and "sliding_window" in config
    window = config.size("sliding_window") if slides else 0
    experts = count_experts(b)
    dense, every = config.items("mlp_only_layers", int), config.size("decoder_sparse_step", 1)

    states = [x := b.embed()]
    for index in range(b.layers):
        layer = f"model.layers.{index}"
        x = x + b.attention(b.norm(x, f"{layer}.input_layernorm"), layer, window=window)
        n = b.norm(x, f"{layer}.post_attention_layernorm")
        sparse = experts and index not in dense and (index + 1) % every == 0
        x = x + (moe(b, n, f"{layer}.mlp", experts) if sparse else b.mlp(n, layer))
        states.append(x)
    return b.graph(states)


def moe(b: GraphBuilder, n: Value, name: str, count: int) -> Value:
    """The sum over the top-k experts of softmax(Wrouter n)[e] * MLP[e](n)"""
    top_k = read_top_k(b, "num_experts_per_tok", count, 8)
    b.act(n)  # Refuses any activation but SiLU.
    experts = read_experts(b, name, count, b.config.size("moe_intermediate_size"))
    router_logits = linear(n, f"{name}.gate", b.hidden, count)
    return Moe(n, router_logits, experts, top_k, b.config.flag("norm_topk_prob", False))
