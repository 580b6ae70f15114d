"""Qwen3.5's language model: Gated DeltaNet layers, with gated attention in every fourth or so.

Its checkpoints also hold a multi-token prediction (MTP) head, which can draft.
"""

from dataclasses import replace
from functools import partial

from skipstone.checkpoint.config import Config
from skipstone.graph import values as g
from skipstone.models.blocks import FULL, GraphBuilder, linear, projection
from skipstone.models.experts import count_experts
from skipstone.models.qwen3_moe import moe
from skipstone.models.rope import interleaved_axes

LINEAR = "linear_attention"
_DEFAULTS = {"head_dim": 256, "partial_rotary_factor": 0.25, "max_position_embeddings": 32_768}
_MOE_TYPE = "qwen3_5_moe_text"
# Far above any published model's. They keep a mistyped size from building a huge graph.
_MAX_DELTA_SIZE, _MAX_EXPERT_WIDTH = 4096, 65_536


def qwen3_5(config: Config, max_model_len: int | None) -> g.Graph:
    config = config.with_defaults(**_DEFAULTS)
    b = GraphBuilder(config, max_model_len, qk_norm=True, norm_offset=1)
    states = [x := b.embed()]
    for index, kind in enumerate(_layer_kinds(b)):
        states.append(x := _layer(b, x, f"model.layers.{index}", kind))
    images = g.ImageAttention(rope_axes=interleaved_axes(config, b.rope))
    model = replace(b.graph(states), images=images)
    return replace(model, mtp_head=_mtp_head(b, model))


def qwen3_5_moe(config: Config, max_model_len: int | None) -> g.Graph:
    """The same, with a mixture of experts and one shared expert in the place of each MLP."""
    config = config.with_defaults(num_experts=256).replaced(norm_topk_prob=True)
    return qwen3_5(config, max_model_len)


def _mtp_head(b: GraphBuilder, model: g.Graph) -> g.Graph:
    """At position p it reads token p, and the model's hidden state at p - 1 or its own."""
    embedded = g.Embed(replace(b.embedding, from_target=True))
    token = b.norm(embedded, "mtp.pre_fc_norm_embedding")
    state = b.norm(g.HiddenInput(b.hidden), "mtp.pre_fc_norm_hidden")
    x = linear(g.Concat((token, state)), "mtp.fc", 2 * b.hidden, b.hidden)
    n = b.norm(_layer(b, x, "mtp.layers.0", FULL, first_position=1), "mtp.norm")
    assert isinstance(model.logits, g.Linear)
    logits = g.Linear(n, g.Projection(replace(model.logits.projection.weight, from_target=True)))
    features = b.norm(g.HiddenInput(b.hidden), "model.norm")
    return g.Graph([n], logits, model.context, target_features=features, images=model.images)


def _layer(b: GraphBuilder, x: g.Value, layer: str, kind: str, first_position: int = 0) -> g.Value:
    n = b.norm(x, f"{layer}.input_layernorm")
    x = x + (_attention(b, n, layer, first_position) if kind == FULL else _delta(b, n, layer))
    n = b.norm(x, f"{layer}.post_attention_layernorm")
    if b.config.text("model_type") != _MOE_TYPE:
        return x + b.mlp(n, layer)
    return x + moe(b, n, f"{layer}.mlp", count_experts(b)) + _shared_expert(b, n, layer)


def _shared_expert(b: GraphBuilder, n: g.Value, layer: str) -> g.Value:
    """sigmoid(w . n) MLP(n). The scalar gate is repeated, to scale the input of Wdown."""
    name = f"{layer}.mlp.shared_expert"
    inner = b.config.size("shared_expert_intermediate_size", 512, _MAX_EXPERT_WIDTH)
    gate, up = (linear(n, f"{name}.{part}_proj", b.hidden, inner) for part in ("gate", "up"))
    weight = g.Sigmoid(g.Linear(n, projection(f"{name}_gate", b.hidden, 1).take([0] * inner)))
    return linear(b.act(gate) * up * weight, f"{name}.down_proj", inner, b.hidden)


def _attention(b: GraphBuilder, n: g.Value, layer: str, first_position: int) -> g.Value:
    """Wo (Attention(q, k, v) * sigmoid(gate)). In Wq, each head's gate follows its query."""
    name, dim, width = f"{layer}.self_attn", b.heads.dim, b.heads.queries * b.heads.dim
    biased = b.config.flag("attention_bias", False)
    both = projection(f"{name}.q_proj", b.hidden, 2 * width, biased)
    q, gate = (
        both.take([row for at in range(start, 2 * width, 2 * dim) for row in range(at, at + dim)])
        for start in (0, dim)
    )
    out = projection(f"{name}.o_proj", width, b.hidden, biased)
    qkv = [q, *b.qkv(layer, biased)[1:]]
    plain = b.attention(n, layer, qkv=qkv, out=out, first_position=first_position)
    assert isinstance(plain, g.Linear)
    return g.Linear(plain.x * g.Sigmoid(g.Linear(n, gate)), out)


def _delta(b: GraphBuilder, n: g.Value, layer: str) -> g.Value:
    name, heads = f"{layer}.linear_attn", _delta_heads(b.config)
    values = heads.values * heads.value_dim
    channels = 2 * heads.keys * heads.key_dim + values
    widths = {"qkv": channels, "z": values, "b": heads.values, "a": heads.values}
    mixed = g.GatedDelta(
        [linear(n, f"{name}.in_proj_{part}", b.hidden, width) for part, width in widths.items()],
        heads,
        conv_weight=g.Tensor(f"{name}.conv1d.weight", (channels, 1, heads.conv_kernel)),
        a_log=g.Tensor(f"{name}.A_log", (heads.values,)),
        dt_bias=g.Tensor(f"{name}.dt_bias", (heads.values,)),
        norm_weight=g.Tensor(f"{name}.norm.weight", (heads.value_dim,)),  # No 1 is added to it.
        eps=b.eps,
    )
    return linear(mixed, f"{name}.out_proj", values, b.hidden)


def _delta_heads(config: Config) -> g.DeltaHeads:
    size = partial(config.size, maximum=_MAX_DELTA_SIZE)
    keys, values = size("linear_num_key_heads", 16), size("linear_num_value_heads", 32)
    if values % keys:
        raise config.error("linear_num_key_heads", f"must divide the {values} value heads")
    key_dim, value_dim = size("linear_key_head_dim", 128), size("linear_value_head_dim", 128)
    return g.DeltaHeads(keys, values, key_dim, value_dim, size("linear_conv_kernel_dim", 4))


def _layer_kinds(b: GraphBuilder) -> list[str]:
    every = b.config.size("full_attention_interval", 4)
    usual = [LINEAR if (index + 1) % every else FULL for index in range(b.layers)]
    kinds = b.config.items("layer_types", str) or usual
    if len(kinds) != b.layers or set(kinds) - {LINEAR} != {FULL}:
        rule = f"must list {LINEAR} or, at least once, {FULL} for each of the {b.layers} layers"
        raise b.config.error("layer_types", rule)
    return kinds
