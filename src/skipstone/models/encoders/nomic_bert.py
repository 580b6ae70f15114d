"""NomicBERT (nomic-embed-text): BERT with RoPE and SwiGLU, and no biases but the norms'."""

from skipstone.checkpoint.config import Config
from skipstone.graph.encoder.values import Tanh, TextEncoder
from skipstone.models.blocks import projection
from skipstone.models.encoders.blocks import EncoderBuilder
from skipstone.models.rope import read_rope

# Early configs, written for the model's own code, use only the second name of each pair.
_OWN_KEYS = {
    "hidden_size": "n_embd",
    "intermediate_size": "n_inner",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "layer_norm_eps": "layer_norm_epsilon",
    "max_position_embeddings": "max_trained_positions",
}
# That code has other variants, which transformers does not.
_REQUIRED_OFF = (
    "causal",
    "prenorm",
    "use_rms_norm",
    "parallel_block",
    "qkv_proj_bias",
    "mlp_fc1_bias",
    "mlp_fc2_bias",
    "rotary_emb_interleaved",
)


def nomic_bert(config: Config) -> TextEncoder:
    _refuse_variants(config)
    keys = {key: own for key, own in _OWN_KEYS.items() if key not in config and own in config}
    config = config.with_defaults(max_position_embeddings=2048)
    b = EncoderBuilder(config, 1e-12, **keys)
    own = config.section("rope_parameters")
    theta = own.number("rope_theta", config.number("rotary_emb_base", 1000))
    rope = read_rope(config.with_defaults(rope_theta=theta), b.head_dim, None)

    x = b.norm(b.tokens() + b.token_types(), "emb_ln")
    for index in range(b.layers):
        layer = f"encoder.layers.{index}"
        qkv = b.fused_qkv(f"{layer}.attn.Wqkv", False)
        x = x + b.attention(x, qkv, b.square(f"{layer}.attn.out_proj", False), rope=rope)
        x = b.norm(x, f"{layer}.norm1")
        gate, up = (projection(f"{layer}.mlp.{n}", b.hidden, b.inner) for n in ("fc12", "fc11"))
        x = b.norm(x + b.gated_mlp(x, gate, up, f"{layer}.mlp.fc2", "silu"), f"{layer}.norm2")
    return b.encoder(x, lambda: Tanh(b.first_token(x, "pooler.dense")), "classifier")


def _refuse_variants(config: Config) -> None:
    if config.count("moe_every_n_layers", 0):
        raise config.error("moe_every_n_layers", "must be 0, since encoders run no experts")
    for key in _REQUIRED_OFF:
        if config.flag(key, False):
            raise config.error(key, "must be false")
    if config.text("activation_function", "swiglu") != "swiglu":
        raise config.error("activation_function", "must be swiglu")
    if config.number("rotary_emb_fraction", 1) != 1:
        raise config.error("rotary_emb_fraction", "must be 1")
