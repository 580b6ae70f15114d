"""Gemma 4: Gemma 3's layers, with wider heads in the global ones and a scalar after each.

The small models also give each layer an embedding of its own, and their last layers share the keys
and values of earlier ones. The mixture of experts has a dense MLP beside its experts.
"""

import math

from skipstone.checkpoint.config import Config
from skipstone.graph import values as g
from skipstone.graph.values import Graph, Tensor, Value
from skipstone.models.blocks import FULL, SLIDING, GraphBuilder, linear
from skipstone.models.experts import count_experts, read_experts, read_top_k

_DEFAULTS = {
    "vocab_size": 262_144,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "sliding_window": 512,
    "tie_word_embeddings": True,
    "hidden_size_per_layer_input": 256,
}
_ROPES = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
}


def gemma4(config: Config, max_model_len: int | None) -> Graph:
    config = config.with_defaults(**_DEFAULTS)
    if config.text("use_bidirectional_attention", "vision") != "vision":
        raise config.error("use_bidirectional_attention", "must be null or vision")
    b = _builder(config, SLIDING, max_model_len)
    # The last layer is global, whatever the config says.
    windows = [*b.windows([(i + 1) % 6 > 0 for i in range(b.layers)])[:-1], 0]
    first_shared = _first_shared_layer(b, windows)
    wide = _builder(config.replaced(**_global_heads(b, windows)), FULL, max_model_len)
    width = config.count("hidden_size_per_layer_input", 0)
    inputs = _per_layer_inputs(b, width) if width else None
    kv: dict[int, tuple[Value, Value]] = {}  # By window: those of the last layer that has its own.

    states = [x := b.embed(scale=math.sqrt(b.hidden))]
    for index, window in enumerate(windows):
        layer, own, shares = f"model.layers.{index}", b if window else wide, index >= first_shared
        n = b.norm(x, f"{layer}.input_layernorm")
        if not shares:
            kv[window] = _keys_and_values(own, n, layer, window)
        update = _attention(own, n, *kv[window], layer, window)
        x = x + b.norm(update, f"{layer}.post_attention_layernorm")

        inner = b.inner * (2 if shares and config.flag("use_double_wide_mlp", False) else 1)
        update = b.mlp(b.norm(x, f"{layer}.pre_feedforward_layernorm"), layer, inner)
        if config.flag("enable_moe_block", False):
            update = b.norm(update, f"{layer}.post_feedforward_layernorm_1")
            update = update + b.norm(_moe(b, x, layer), f"{layer}.post_feedforward_layernorm_2")
        x = x + b.norm(update, f"{layer}.post_feedforward_layernorm")

        if inputs:
            gate = g.Gelu(linear(x, f"{layer}.per_layer_input_gate", b.hidden, width))
            gated = gate * g.Columns(inputs, index * width)
            update = linear(gated, f"{layer}.per_layer_projection", width, b.hidden)
            x = x + b.norm(update, f"{layer}.post_per_layer_input_norm")
        states.append(x := g.Scale(x, Tensor(f"{layer}.layer_scalar", (1,))))
    return b.graph(states, b.softcap("final_logit_softcapping"))


def gemma4_unified(config: Config, max_model_len: int | None) -> Graph:
    """The 12B model: the same, with neither per-layer embeddings nor experts."""
    config = config.with_defaults(max_position_embeddings=262_144, sliding_window=1024)
    return gemma4(config.replaced(hidden_size_per_layer_input=0, enable_moe_block=0), max_model_len)


def _keys_and_values(b: GraphBuilder, n: Value, layer: str, window: int) -> tuple[Value, Value]:
    _, k, v = (g.Linear(n, part) for part in b.qkv(layer, b.config.flag("attention_bias", False)))
    if not window and b.config.flag("attention_k_eq_v", False):
        v = k
    return g.Rope(b.norm(k, f"{layer}.self_attn.k_norm", b.heads.dim), b.rope), g.UnitNorm(v, b.eps)


def _attention(b: GraphBuilder, n: Value, k: Value, v: Value, layer: str, window: int) -> Value:
    name, biased = f"{layer}.self_attn", b.config.flag("attention_bias", False)
    width = b.heads.queries * b.heads.dim
    q = b.norm(linear(n, f"{name}.q_proj", b.hidden, width, biased), f"{name}.q_norm", b.heads.dim)
    attended = g.Attention(g.Rope(q, b.rope), k, v, b.heads, window, scale=1.0)
    return linear(attended, f"{name}.o_proj", width, b.hidden, biased)


def _moe(b: GraphBuilder, x: Value, layer: str) -> Value:
    count, router = count_experts(b), f"{layer}.router"
    n = g.RmsNorm(x, Tensor(f"{router}.scale", (b.hidden,)), b.eps)
    return g.Moe(
        b.norm(x, f"{layer}.pre_feedforward_layernorm_2"),
        g.Scale(linear(n, f"{router}.proj", b.hidden, count), 1 / math.sqrt(b.hidden)),
        read_experts(b, layer, count, b.config.size("moe_intermediate_size")),
        read_top_k(b, "top_k_experts", count),
        renormalize=True,
        activation="gelu",
        expert_scales=Tensor(f"{router}.per_expert_scale", (count,)),
    )


def _per_layer_inputs(b: GraphBuilder, width: int) -> Value:
    """`width` columns for each layer, from a table and from the token's ordinary embedding."""
    key, tokens, columns = "vocab_size_per_layer_input", b.embedding.shape[0], b.layers * width
    if (rows := b.config.size(key, 262_144)) < tokens:
        raise b.config.error(key, f"must be at least the vocab_size of {tokens}")
    looked_up = g.Embed(
        Tensor("model.embed_tokens_per_layer.weight", (rows, columns)), math.sqrt(width)
    )
    # transformers projects the scaled embedding, and then divides by the same scale.
    projected = linear(b.embed(), "model.per_layer_model_projection", b.hidden, columns)
    normed = b.norm(projected, "model.per_layer_projection_norm", width)
    return g.Scale(looked_up + normed, math.sqrt(0.5))


def _first_shared_layer(b: GraphBuilder, windows: list[int]) -> int:
    first = b.layers - b.config.count("num_kv_shared_layers", 0)
    if set(windows[: max(first, 0)]) != set(windows):
        raise b.config.error("num_kv_shared_layers", "must leave out a layer of each layer type")
    return first


def _global_heads(b: GraphBuilder, windows: list[int]) -> dict[str, int]:
    """The sizes in which the global layers differ. Newer files list them for each such layer."""
    config = b.config
    if "per_layer_config" not in config:
        dim, kv = config.size("global_head_dim", 512), b.heads.kv
        if config.flag("attention_k_eq_v", False):
            kv = config.size("num_global_key_value_heads", kv)
        if dim % 2:
            raise config.error("global_head_dim", "must be even")
        if b.heads.queries % kv:
            raise config.error("num_global_key_value_heads", "must divide num_attention_heads")
        return {"head_dim": dim, "num_key_value_heads": kv}
    section = config.section("per_layer_config")
    layers = {label.lstrip("0") or "0": section.section(label) for label in section}
    listed = {label: {key: own.size(key) for key in own} for label, own in layers.items()}
    sizes = listed.get(str(b.layers - 1), {})
    expected = {str(index): sizes for index, window in enumerate(windows) if sizes and not window}
    if listed != expected or not set(sizes) <= {"head_dim", "num_key_value_heads"}:
        rule = "must give all global layers, and no others, one head_dim and num_key_value_heads"
        raise config.error("per_layer_config", rule)
    return sizes


def _builder(config: Config, kind: str, max_model_len: int | None) -> GraphBuilder:
    rope = config.section("rope_parameters").section(kind) or Config(_ROPES[kind])
    if rope.text("rope_type", "default") != "proportional":
        rope = rope.replaced(partial_rotary_factor=None)  # As in transformers.
    own = config.replaced(rope_parameters=rope, rope_scaling=None, partial_rotary_factor=None)
    return GraphBuilder(own, max_model_len, gelu=True)
