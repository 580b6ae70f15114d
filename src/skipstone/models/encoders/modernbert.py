"""ModernBERT: norms before each block, RoPE, a gated MLP, and local attention in most layers."""

from skipstone.checkpoint.config import Config
from skipstone.graph.encoder.values import Pool, TextEncoder
from skipstone.graph.values import Linear, RopeFrequencies, Value
from skipstone.models.blocks import FULL, SLIDING, projection, read_layer_types
from skipstone.models.encoders.blocks import EncoderBuilder
from skipstone.models.rope import read_rope

# Where older files keep each kind of layer's base, and its default.
_THETAS = {FULL: ("global_rope_theta", 160_000), SLIDING: ("local_rope_theta", 10_000)}


def modernbert(config: Config) -> TextEncoder:
    config = config.with_defaults(max_position_embeddings=8192)
    b = EncoderBuilder(config, 1e-5, layer_norm_eps="norm_eps", hidden_act="hidden_activation")
    attention_bias, mlp_bias, norm_bias = (
        config.flag(f"{part}_bias", False) for part in ("attention", "mlp", "norm")
    )
    period = config.size("global_attn_every_n_layers", 3)
    kinds = read_layer_types(config, [index % period > 0 for index in range(b.layers)])
    ropes = {kind: _rope(config, kind, b.head_dim) for kind in _THETAS}
    radii = {FULL: None, SLIDING: config.size("local_attention", 128) // 2}

    x = b.norm(b.tokens("tok_embeddings"), "embeddings.norm", norm_bias)
    for index, kind in enumerate(kinds):
        layer = f"layers.{index}"
        n = b.norm(x, f"{layer}.attn_norm", norm_bias) if index else x
        qkv = b.fused_qkv(f"{layer}.attn.Wqkv", attention_bias)
        out = b.square(f"{layer}.attn.Wo", attention_bias)
        x = x + b.attention(n, qkv, out, rope=ropes[kind], radius=radii[kind])
        n = b.norm(x, f"{layer}.mlp_norm", norm_bias)
        both = projection(f"{layer}.mlp.Wi", b.hidden, 2 * b.inner, mlp_bias)
        gate, up = both.split(b.inner, b.inner)
        x = x + b.gated_mlp(n, gate, up, f"{layer}.mlp.Wo", "gelu")
    x = b.norm(x, "final_norm", norm_bias)

    def head() -> Value:
        if (mode := config.text("classifier_pooling", "cls")) not in ("cls", "mean"):
            raise config.error("classifier_pooling", "must be cls or mean")
        pooled = Pool(x, ("cls" if mode == "cls" else "mean",))
        dense = Linear(pooled, b.square("head.dense", config.flag("classifier_bias", False)))
        return b.norm(b.act(dense, "classifier_activation"), "head.norm", norm_bias)

    return b.encoder(x, head, "classifier")


def _rope(config: Config, kind: str, dim: int) -> RopeFrequencies:
    key, default = _THETAS[kind]
    if kind == SLIDING and key not in config.with_defaults(**{key: default}):
        key, default = _THETAS[FULL]  # If the local base is null, all layers use the global one.
    own = config.section("rope_parameters").section(kind)
    theta = own.number("rope_theta", config.number(key, default))
    return read_rope(config.replaced(rope_parameters=own, rope_theta=theta), dim, None)
