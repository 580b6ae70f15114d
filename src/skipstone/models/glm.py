"""GLM-4: RoPE rotates half of each head, in interleaved pairs. `glm4` also norms each update."""

from collections.abc import Sequence

from skipstone.checkpoint.config import Config
from skipstone.graph.values import Graph, Projection
from skipstone.models.blocks import GraphBuilder


def glm(config: Config, max_model_len: int | None, post_norms: bool = False) -> Graph:
    config = config.with_defaults(
        num_key_value_heads=2,
        head_dim=128,
        partial_rotary_factor=0.5,
        rms_norm_eps=1.5625e-7,
        max_position_embeddings=131_072,
    )
    b = GraphBuilder(config, max_model_len)
    states = [x := b.embed()]
    for index in range(b.layers):
        layer = f"model.layers.{index}"
        qkv = deinterleave_rope(b, b.qkv(layer, config.flag("attention_bias", True)))
        update = b.attention(b.norm(x, f"{layer}.input_layernorm"), layer, qkv=qkv)
        x = x + (b.norm(update, f"{layer}.post_self_attn_layernorm") if post_norms else update)
        n = b.norm(x, f"{layer}.post_attention_layernorm")
        update = b.fused_mlp(n, f"{layer}.mlp.gate_up_proj", f"{layer}.mlp.down_proj")
        x = x + (b.norm(update, f"{layer}.post_mlp_layernorm") if post_norms else update)
        states.append(x)
    return b.graph(states)


def glm4(config: Config, max_model_len: int | None) -> Graph:
    return glm(config, max_model_len, post_norms=True)


def deinterleave_rope(b: GraphBuilder, qkv: Sequence[Projection]) -> list[Projection]:
    """Moves each pair (2i, 2i + 1) of a query's and a key's dimensions to (i, i + n).

    That is where `Rope` expects them. Permuting queries and keys alike changes no score.
    """
    dim, rotated = b.heads.dim, 2 * len(b.rope.inv_freq)
    order = [*range(0, rotated, 2), *range(1, rotated, 2), *range(rotated, dim)]
    q, k = (
        part.take([head + at for head in range(0, part.weight.shape[0], dim) for at in order])
        for part in qkv[:2]
    )
    return [q, k, qkv[2]]
