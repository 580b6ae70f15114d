"""BERT (MiniLM, E5, BGE, GTE), and RoBERTa, XLM-R and ELECTRA, which have the same layers."""

from skipstone.checkpoint.config import Config
from skipstone.graph.encoder.values import ExactGelu, Tanh, TextEncoder
from skipstone.graph.values import Value
from skipstone.models.blocks import linear
from skipstone.models.encoders.blocks import EncoderBuilder


def bert(config: Config) -> TextEncoder:
    b = EncoderBuilder(config)
    x = _layers(b, _embeddings(b, b.hidden))
    return b.encoder(x, lambda: Tanh(b.first_token(x, "pooler.dense")), "classifier")


def roberta(config: Config) -> TextEncoder:
    b = EncoderBuilder(config)
    x = _layers(b, _embeddings(b, b.hidden))
    return b.encoder(
        x,
        lambda: Tanh(b.first_token(x, "classifier.dense")),
        "classifier.out_proj",
        first_position=config.count("pad_token_id", 1) + 1,
    )


def electra(config: Config) -> TextEncoder:
    b = EncoderBuilder(config)
    width = config.size("embedding_size", 128)
    x = _embeddings(b, width)
    if width != b.hidden:
        x = linear(x, "embeddings_project", width, b.hidden, True)
    x = _layers(b, x)
    return b.encoder(
        x, lambda: ExactGelu(b.first_token(x, "classifier.dense")), "classifier.out_proj"
    )


def _embeddings(b: EncoderBuilder, width: int) -> Value:
    x = b.tokens(width=width) + b.token_types(width) + b.positions(width)
    return b.norm(x, "embeddings.LayerNorm", width=width)


def _layers(b: EncoderBuilder, x: Value) -> Value:
    for index in range(b.layers):
        layer = f"encoder.layer.{index}"
        qkv = [b.square(f"{layer}.attention.self.{part}") for part in ("query", "key", "value")]
        x = x + b.attention(x, qkv, b.square(f"{layer}.attention.output.dense"))
        x = b.norm(x, f"{layer}.attention.output.LayerNorm")
        x = x + b.mlp(x, f"{layer}.intermediate.dense", f"{layer}.output.dense")
        x = b.norm(x, f"{layer}.output.LayerNorm")
    return x
