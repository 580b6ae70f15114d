"""Qwen3's mixture of experts: Qwen3, with a router and many small MLPs in place of most MLPs."""

from skipstone.checkpoint.config import Config
from skipstone.graph.values import Expert, Graph, Moe, Value
from skipstone.models.blocks import GraphBuilder, linear, projection

_MAX_EXPERTS = 2**17  # In all layers. The graph is built before any tensor is checked.


def qwen3_moe(config: Config, max_model_len: int | None) -> Graph:
    config = config.with_defaults(max_position_embeddings=32_768, sliding_window=4096)
    d = GraphBuilder(config, max_model_len, qk_norm=True)
    slides = config.flag("use_sliding_window", False) and "sliding_window" in config
    window = config.size("sliding_window") if slides else 0
    experts = count_experts(d)
    dense, every = config.items("mlp_only_layers", int), config.size("decoder_sparse_step", 1)

    states = [x := d.embed()]
    for index in range(d.layers):
        layer = f"model.layers.{index}"
        x = x + d.attention(d.norm(x, f"{layer}.input_layernorm"), layer, window=window)
        n = d.norm(x, f"{layer}.post_attention_layernorm")
        sparse = experts and index not in dense and (index + 1) % every == 0
        x = x + (moe(d, n, f"{layer}.mlp", experts) if sparse else d.mlp(n, layer))
        states.append(x)
    return d.graph(states)


def moe(d: GraphBuilder, n: Value, name: str, count: int) -> Value:
    """The sum over the top-k experts of softmax(Wrouter n)[e] * MLP[e](n)"""
    inner, top_k = d.config.size("moe_intermediate_size"), d.config.size("num_experts_per_tok", 8)
    if top_k > count:
        raise d.config.error("num_experts_per_tok", f"must be at most the {count} experts")
    d.act(n)  # Refuses any activation but SiLU.
    experts = [
        Expert(
            projection(f"{name}.experts.{index}.gate_proj", d.hidden, inner),
            projection(f"{name}.experts.{index}.up_proj", d.hidden, inner),
            projection(f"{name}.experts.{index}.down_proj", inner, d.hidden),
        )
        for index in range(count)
    ]
    router_logits = linear(n, f"{name}.gate", d.hidden, count)
    return Moe(n, router_logits, experts, top_k, d.config.flag("norm_topk_prob", False))


def count_experts(d: GraphBuilder) -> int:
    key = "num_local_experts" if "num_local_experts" in d.config else "num_experts"
    count, maximum = d.config.count(key), _MAX_EXPERTS // d.layers
    if count > maximum:
        raise d.config.error(key, f"must be at most {maximum}")
    return count
