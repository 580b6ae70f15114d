"""Qwen3's mixture of experts: Qwen3, with a router and many small MLPs in place of most MLPs."""

from skipstone.checkpoint.config import Config
from skipstone.graph.values import Expert, Graph, Moe, Value
from skipstone.models.blocks import GraphBuilder, linear, projection

_MAX_EXPERTS = 2**17  # In all layers. The graph is built before any tensor is checked.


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
    inner, top_k = b.config.size("moe_intermediate_size"), b.config.size("num_experts_per_tok", 8)
    if top_k > count:
        raise b.config.error("num_experts_per_tok", f"must be at most the {count} experts")
    b.act(n)  # Refuses any activation but SiLU.
    experts = [
        Expert(
            projection(f"{name}.experts.{index}.gate_proj", b.hidden, inner),
            projection(f"{name}.experts.{index}.up_proj", b.hidden, inner),
            projection(f"{name}.experts.{index}.down_proj", inner, b.hidden),
        )
        for index in range(count)
    ]
    router_logits = linear(n, f"{name}.gate", b.hidden, count)
    return Moe(n, router_logits, experts, top_k, b.config.flag("norm_topk_prob", False))


def count_experts(b: GraphBuilder) -> int:
    key = "num_local_experts" if "num_local_experts" in b.config else "num_experts"
    count, maximum = b.config.count(key), _MAX_EXPERTS // b.layers
    if count > maximum:
        raise b.config.error(key, f"must be at most {maximum}")
    return count
