"""MPNet: RoBERTa without token types, and with T5's bias for the distance between two tokens."""

from skipstone.checkpoint.config import Config
from skipstone.graph.encoder.values import RelativeBias, Tanh, TextEncoder
from skipstone.graph.values import Tensor
from skipstone.models.encoders.blocks import EncoderBuilder

# transformers uses these whatever the config says.
_BUCKETS, _MAX_DISTANCE, _FIRST_POSITION = 32, 128, 2


def mpnet(config: Config) -> TextEncoder:
    b = EncoderBuilder(config)
    if config.size("relative_attention_num_buckets", _BUCKETS) != _BUCKETS:
        raise config.error("relative_attention_num_buckets", f"must be {_BUCKETS}")
    table = Tensor("encoder.relative_attention_bias.weight", (_BUCKETS, b.heads))
    bias = RelativeBias(table, tuple(map(_bucket, range(-_MAX_DISTANCE, _MAX_DISTANCE + 1))))

    x = b.norm(b.tokens() + b.positions(), "embeddings.LayerNorm")
    for index in range(b.layers):
        layer = f"encoder.layer.{index}"
        *qkv, out = (b.square(f"{layer}.attention.attn.{part}") for part in "qkvo")
        x = b.norm(x + b.attention(x, qkv, out, bias=bias), f"{layer}.attention.LayerNorm")
        x = x + b.mlp(x, f"{layer}.intermediate.dense", f"{layer}.output.dense")
        x = b.norm(x, f"{layer}.output.LayerNorm")
    return b.encoder(
        x,
        lambda: Tanh(b.first_token(x, "classifier.dense")),
        "classifier.out_proj",
        _FIRST_POSITION,
    )


def _bucket(distance: int) -> int:
    """Each direction has 16: one for each distance below 8, then two for each doubling."""
    size = abs(distance)
    # 8 + floor(2 log2(size / 8)), in integers, so that every machine rounds alike.
    bucket = size if size < 8 else min(15, (size * size).bit_length() + 1)
    return bucket + (16 if distance > 0 else 0)
