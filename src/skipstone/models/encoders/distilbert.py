"""DistilBERT: BERT under other names, and without token types."""

from skipstone.checkpoint.config import Config
from skipstone.graph.encoder.values import Relu, TextEncoder
from skipstone.models.encoders.blocks import EncoderBuilder


def distilbert(config: Config) -> TextEncoder:
    b = EncoderBuilder(
        config.replaced(layer_norm_eps=None),  # transformers ignores it.
        hidden_size="dim",
        intermediate_size="hidden_dim",
        num_hidden_layers="n_layers",
        num_attention_heads="n_heads",
        hidden_act="activation",
    )
    x = b.norm(b.tokens() + b.positions(), "embeddings.LayerNorm")
    for index in range(b.layers):
        layer = f"transformer.layer.{index}"
        *qkv, out = (b.square(f"{layer}.attention.{part}_lin") for part in ("q", "k", "v", "out"))
        x = b.norm(x + b.attention(x, qkv, out), f"{layer}.sa_layer_norm")
        x = x + b.mlp(x, f"{layer}.ffn.lin1", f"{layer}.ffn.lin2")
        x = b.norm(x, f"{layer}.output_layer_norm")
    return b.encoder(x, lambda: Relu(b.first_token(x, "pre_classifier")), "classifier")
