"""The parts of config.json that the families share, from a GGUF file's settings and shapes."""

import math
from typing import Any, TypeAlias

from skipstone.checkpoint.gguf.header import Header, TensorInfo
from skipstone.checkpoint.gguf.metadata import Metadata
from skipstone.checkpoint.gguf.rope import ReadVector, rope_parameters

Json: TypeAlias = dict[str, Any]

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
_MAX_LAYERS, _MAX_HEAD_DIM, _MAX_EXPERTS = 4096, 4096, 2**17  # The last is of all the layers.


class Sizes:
    """A first shard alone may lack any tensor, so the settings come first."""

    def __init__(self, header: Header, settings: Metadata, read: ReadVector | None) -> None:
        self.settings, self.tensors, self._read = settings, header.tensors, read
        self._tokens = header.metadata.get("tokenizer.ggml.tokens")
        blocks = settings.size("block_count", maximum=_MAX_LAYERS)
        self.layers = blocks - settings.count("nextn_predict_layers", 0)
        if self.layers < 1:
            raise settings.error("nextn_predict_layers", "must be less than block_count")
        self.hidden = settings.size("embedding_length")
        self.heads = max(settings.per_layer("attention.head_count", self.layers))
        if not self.heads:
            raise settings.error("attention.head_count", "must be positive")
        # ChatGLM's converter does not write the size of a head.
        out = self.find("attn_output.weight")
        usual = (out.shape[-1] if out else self.hidden) // self.heads
        self.head_dim = self.even_size("attention.key_length", usual)

    def find(self, part: str) -> TensorInfo | None:
        """The first layer's tensor of this name, of those that have one."""
        names = (f"blk.{layer}.{part}" for layer in range(self.layers))
        return next((self.tensors[name] for name in names if name in self.tensors), None)

    def even_size(self, key: str, default: int | None = None) -> int:
        size = self.settings.size(key, default, _MAX_HEAD_DIM)
        if size % 2:
            raise self.settings.error(key, "must be even")
        return size

    def kv_heads(self) -> list[int]:
        """For each layer. Ollama gives 0 for a layer with no attention."""
        key = "attention.head_count_kv"
        counts = self.settings.per_layer(key, self.layers) if key in self.settings else []
        if any(count and self.heads % count for count in counts):
            raise self.settings.error(key, f"must divide the {self.heads} attention heads")
        return counts if any(counts) else [self.heads] * self.layers

    def rope(self, base: float = 10_000, rotated: int | None = None) -> Json:
        pairs = (rotated or self.head_dim) // 2
        return rope_parameters(self.settings, self.tensors, self._read, base, pairs)

    def common(self, model_type: str, base: float = 10_000, share: float | None = None) -> Json:
        """`share` is the usual part of a head that RoPE rotates, in families where it varies."""
        settings, dim = self.settings, self.head_dim
        rotated = self.even_size("rope.dimension_count", int(dim * share)) if share else dim
        if rotated > dim:
            raise settings.error("rope.dimension_count", f"must be at most {dim}")
        embedding = self.tensors.get("token_embd.weight")
        listed = len(self._tokens) if isinstance(self._tokens, list) else None
        config = {
            "model_type": model_type,
            "vocab_size": embedding.shape[0] if embedding else listed,
            "hidden_size": self.hidden,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": max(self.kv_heads()),
            "head_dim": dim,
            "max_position_embeddings": settings.size("context_length"),
            "rms_norm_eps": settings.number("attention.layer_norm_rms_epsilon", 1e-6),
            "rope_parameters": self.rope(base, rotated),
            "tie_word_embeddings": "output.weight" not in self.tensors,
            "attention_bias": bool(self.find("attn_q.bias") or self.find("attn_qkv.bias")),
        }
        if settings.get("feed_forward_length") or not settings.get("expert_count"):
            config["intermediate_size"] = self.width("feed_forward_length")
        if rotated != dim:
            config["partial_rotary_factor"] = fraction(rotated, dim)
        return config

    def width(self, key: str) -> int:
        """The first layer's."""
        if not (width := self.settings.per_layer(key, self.layers)[0]):
            raise self.settings.error(key, "must be positive")
        return width

    def experts(self) -> Json:
        count = self.settings.size("expert_count", maximum=_MAX_EXPERTS // self.layers)
        down = self.find("ffn_down_exps.weight")
        return {
            "num_experts": count,
            "num_experts_per_tok": self.settings.size("expert_used_count", maximum=count),
            "moe_intermediate_size": self.settings.size(
                "expert_feed_forward_length", down and down.shape[-1]
            ),
        }

    def windows(self, period: int) -> Json:
        """Unless the file lists them, the last layer of each `period` sees everything."""
        key, window = "attention.sliding_window_pattern", self.window()
        if isinstance(self.settings.get(key), list):
            slides = self.settings.per_layer(key, self.layers)
        else:
            period = self.settings.size(key, period)
            slides = [(layer + 1) % period for layer in range(self.layers)]
        kinds = [SLIDING if slide and window else FULL for slide in slides]
        return {"sliding_window": window, "layer_types": kinds}

    def window(self) -> int | None:
        return self.settings.count("attention.sliding_window", 0) or None


def fraction(part: int, whole: int) -> float:
    """One that gives `part` again, when it is multiplied by `whole` and rounded down."""
    share = part / whole
    return share if int(whole * share) == part else math.nextafter(share, 1)
