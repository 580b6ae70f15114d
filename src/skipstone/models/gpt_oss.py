"""gpt-oss: attention with sinks, a short window in every other layer, and clamped experts."""

from skipstone.checkpoint.config import Config
from skipstone.graph.values import ClampedSwiglu, Graph, Moe, Tensor, Value
from skipstone.models.blocks import GraphBuilder, linear
from skipstone.models.experts import count_experts, read_experts, read_top_k

_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "original_max_position_embeddings": 4096,
    "truncate": False,
}
_DEFAULTS = {
    "attention_bias": True,
    "head_dim": 64,
    "max_position_embeddings": 131_072,
    "num_experts": 128,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "sliding_window": 128,
}


def gpt_oss(config: Config, max_model_len: int | None) -> Graph:
    rope = config.section("rope_scaling") or config.section("rope_parameters") or Config(_YARN)
    rope = rope.with_defaults(rope_theta=config.number("rope_theta", 150_000))
    b = GraphBuilder(config.with_defaults(**_DEFAULTS).replaced(rope_scaling=rope), max_model_len)
    states = [x := b.embed()]
    for index, window in enumerate(b.windows([i % 2 == 0 for i in range(b.layers)])):
        layer = f"model.layers.{index}"
        sinks = Tensor(f"{layer}.self_attn.sinks", (b.heads.queries,))
        n = b.norm(x, f"{layer}.input_layernorm")
        x = x + b.attention(n, layer, window=window, sinks=sinks)
        x = x + _moe(b, b.norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp")
        states.append(x)
    return b.graph(states)


def _moe(b: GraphBuilder, n: Value, name: str) -> Value:
    count, number = count_experts(b), b.config.number
    return Moe(
        n,
        linear(n, f"{name}.router", b.hidden, count, biased=True),
        read_experts(b, name, count, b.inner, biased=True),
        read_top_k(b, "num_experts_per_tok", count, 4),
        renormalize=True,
        activation=ClampedSwiglu(number("swiglu_limit", 7), number("swiglu_alpha", 1.702)),
    )
