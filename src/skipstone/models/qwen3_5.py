"""Qwen3.5's language model: Gated DeltaNet layers, with gated attention in every fourth or so.

Its checkpoints also hold a multi-token prediction (MTP) head, which can draft.
"""

from dataclasses import replace
from functools import partial

from skipstone.checkpoint.config import Config
from skipstone.graph import values as g
from skipstone.models.blocks import FULL, GraphBuilder, linear, projection
from skipstone.models.qwen3_moe import count_experts, moe

LINEAR = "linear_attention"
_DEFAULTS = {"head_dim": 256, "partial_rotary_factor": 0.25, "max_position_embeddings": 32_768}
_MOE_TYPE = "qwen3_5_moe_text"
# Far above any published model's. They keep a mistyped size from building a huge graph.
_MAX_DELTA_SIZE, _MAX_EXPERT_WIDTH = 4096, 65_536


def qwen3_5(config: Config, max_model_len: int | None) -> g.Graph:
    config = config.with_defaults(**_DEFAULTS)
    d = GraphBuilder(config, max_model_len, qk_norm=True, norm_offset=1)
    states = [x := d.embed()]
    for index, kind in enumerate(_layer_kinds(d)):
        states.append(x := _layer(d, x, f"model.layers.{index}", kind))
    model = d.graph(states)
    return replace(model, mtp_head=_mtp_head(d, model))


def qwen3_5_moe(config: Config, max_model_len: int | None) -> g.Graph:
    """The same, with a mixture of experts and one shared expert in the place of each MLP."""
    config = config.with_defaults(num_experts=256).replaced(norm_topk_prob=True)
    return qwen3_5(config, max_model_len)


def _mtp_head(d: GraphBuilder, model: g.Graph) -> g.Graph:
    """At position p it reads token p, and the model's hidden state at p - 1 or its own."""
    embedded = g.Embed(replace(d.embedding, from_target=True))
    token = d.norm(embedded, "mtp.pre_fc_norm_embedding")
    state = d.norm(g.HiddenInput(d.hidden), "mtp.pre_fc_norm_hidden")
    x = linear(g.Concat((token, state)), "mtp.fc", 2 * d.hidden, d.hidden)
    n = d.norm(_layer(d, x, "mtp.layers.0", FULL, first_position=1), "mtp.norm")
    assert isinstance(model.logits, g.Linear)
    logits = g.Linear(n, g.Projection(replace(model.logits.projection.weight, from_target=True)))
    features = d.norm(g.HiddenInput(d.hidden), "model.norm")
    return g.Graph([n], logits, model.context, target_features=features)


def _layer(d: GraphBuilder, x: g.Value, layer: str, kind: str, first_position: int = 0) -> g.Value:
    n = d.norm(x, f"{layer}.input_layernorm")
    x = x + (_attention(d, n, layer, first_position) if kind == FULL else _delta(d, n, layer))
    n = d.norm(x, f"{layer}.post_attention_layernorm")
    if d.config.text("model_type") != _MOE_TYPE:
        return x + d.mlp(n, layer)
    return x + moe(d, n, f"{layer}.mlp", count_experts(d)) + _shared_expert(d, n, layer)


def _shared_expert(d: GraphBuilder, n: g.Value, layer: str) -> g.Value:
    """sigmoid(w . n) MLP(n). The scalar gate is repeated, to scale the input of Wdown."""
    name = f"{layer}.mlp.shared_expert"
    inner = d.config.size("shared_expert_intermediate_size", 512, _MAX_EXPERT_WIDTH)
    gate, up = (linear(n, f"{name}.{part}_proj", d.hidden, inner) for part in ("gate", "up"))
    weight = g.Sigmoid(g.Linear(n, projection(f"{name}_gate", d.hidden, 1).take([0] * inner)))
    return linear(d.act(gate) * up * weight, f"{name}.down_proj", inner, d.hidden)


def _attention(d: GraphBuilder, n: g.Value, layer: str, first_position: int) -> g.Value:
    """Wo (Attention(q, k, v) * sigmoid(gate)). In Wq, each head's gate follows its query."""
    name, dim, width = f"{layer}.self_attn", d.heads.dim, d.heads.queries * d.heads.dim
    biased = d.config.flag("attention_bias", False)
    both = projection(f"{name}.q_proj", d.hidden, 2 * width, biased)
    q, gate = (
        both.take([row for at in range(start, 2 * width, 2 * dim) for row in range(at, at + dim)])
        for start in (0, dim)
    )
    out = projection(f"{name}.o_proj", width, d.hidden, biased)
    qkv = [q, *d.qkv(layer, biased)[1:]]
    plain = d.attention(n, layer, qkv=qkv, out=out, first_position=first_position)
    assert isinstance(plain, g.Linear)
    return g.Linear(plain.x * g.Sigmoid(g.Linear(n, gate)), out)


def _delta(d: GraphBuilder, n: g.Value, layer: str) -> g.Value:
    name, heads = f"{layer}.linear_attn", _delta_heads(d.config)
    values = heads.values * heads.value_dim
    channels = 2 * heads.keys * heads.key_dim + values
    widths = {"qkv": channels, "z": values, "b": heads.values, "a": heads.values}
    mixed = g.GatedDelta(
        [linear(n, f"{name}.in_proj_{part}", d.hidden, width) for part, width in widths.items()],
        heads,
        conv_weight=g.Tensor(f"{name}.conv1d.weight", (channels, 1, heads.conv_kernel)),
        a_log=g.Tensor(f"{name}.A_log", (heads.values,)),
        dt_bias=g.Tensor(f"{name}.dt_bias", (heads.values,)),
        norm_weight=g.Tensor(f"{name}.norm.weight", (heads.value_dim,)),  # No 1 is added to it.
        eps=d.eps,
    )
    return linear(mixed, f"{name}.out_proj", values, d.hidden)


def _delta_heads(config: Config) -> g.DeltaHeads:
    size = partial(config.size, maximum=_MAX_DELTA_SIZE)
    keys, values = size("linear_num_key_heads", 16), size("linear_num_value_heads", 32)
    if values % keys:
        raise config.error("linear_num_key_heads", f"must divide the {values} value heads")
    key_dim, value_dim = size("linear_key_head_dim", 128), size("linear_value_head_dim", 128)
    return g.DeltaHeads(keys, values, key_dim, value_dim, size("linear_conv_kernel_dim", 4))


def _layer_kinds(d: GraphBuilder) -> list[str]:
    every = d.config.size("full_attention_interval", 4)
    usual = [LINEAR if (index + 1) % every else FULL for index in range(d.layers)]
    kinds = d.config.items("layer_types", str) or usual
    if len(kinds) != d.layers or set(kinds) - {LINEAR} != {FULL}:
        rule = f"must list {LINEAR} or, at least once, {FULL} for each of the {d.layers} layers"
        raise d.config.error("layer_types", rule)
    return kinds
