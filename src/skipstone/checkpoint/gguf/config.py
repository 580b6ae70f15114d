"""The config.json of the checkpoint that a GGUF file was converted from."""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from skipstone.checkpoint.gguf.header import Header, TensorInfo
from skipstone.checkpoint.gguf.metadata import Metadata
from skipstone.checkpoint.gguf.rope import ReadVector, rope_parameters
from skipstone.errors import ModelError

Json: TypeAlias = dict[str, Any]

FORMAT_KEY, FORMAT = "weights_format", "gguf"
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
_MAX_LAYERS, _MAX_HEAD_DIM, _MAX_EXPERTS = 4096, 4096, 2**17  # The last is of all the layers.
_GEMMA3_27B_LAYERS = 62
_NOT_MODELS = {
    "clip": "is a vision projector (mmproj), not a language model",
    "mmproj": "is a vision projector (mmproj), not a language model",
    "adapter": "is a LoRA adapter in GGUF, and adapters are read only in PEFT's format",
    "imatrix": "is an importance matrix (imatrix), not a language model",
    "controlvector": "is a control vector, not a language model",
}


class _File:
    """What every family's config is made from. A first shard alone may lack any tensor."""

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
        if self.find("ffn_down.weight") or not settings.count("expert_count", 0):
            config["intermediate_size"] = self.width("feed_forward_length")
        if rotated != dim:
            share = rotated / dim  # It is multiplied by `dim` again, and rounded down.
            exact = int(dim * share) == rotated
            config["partial_rotary_factor"] = share if exact else math.nextafter(share, 1)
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


def _llama(f: _File) -> Json:
    """Also Mistral, whose sliding window the converter leaves out."""
    if f.settings.count("expert_count", 0):
        raise f.settings.unsupported("is a mixture of experts of Mixtral's kind")
    return f.common("llama") | {"mlp_bias": bool(f.find("ffn_up.bias"))}


def _mistral3(f: _File) -> Json:
    config = _llama(f)
    if f.settings.get("attention.temperature_scale"):
        trained = f.settings.size("rope.scaling.original_context_length")
        config["rope_parameters"]["original_max_position_embeddings"] = trained
        config |= {"model_type": "ministral3", "sliding_window": None}
    return config


def _qwen3_moe(f: _File) -> Json:
    dense = [layer for layer in range(f.layers) if f"blk.{layer}.ffn_down.weight" in f.tensors]
    return f.common("qwen3_moe") | f.experts() | {"norm_topk_prob": True, "mlp_only_layers": dense}


def _qwen3_5(f: _File) -> Json:
    settings, key = f.settings, "attention.recurrent_layers"
    if key in settings:
        recurrent = settings.per_layer(key, f.layers)
    elif 0 in f.kv_heads():
        recurrent = [not count for count in f.kv_heads()]
    else:
        every = settings.size("full_attention_interval", 4)
        recurrent = [(layer + 1) % every for layer in range(f.layers)]
    keys, values = settings.size("ssm.group_count"), settings.size("ssm.time_step_rank")
    if values % keys:
        raise settings.error("ssm.group_count", f"must divide the {values} value heads")
    if (inner := settings.size("ssm.inner_size")) % values:
        raise settings.error("ssm.inner_size", f"must be a multiple of the {values} value heads")
    return f.common("qwen3_5_text", share=0.25) | {
        "layer_types": [LINEAR if linear else FULL for linear in recurrent],
        "linear_num_key_heads": keys,
        "linear_num_value_heads": values,
        "linear_key_head_dim": settings.size("ssm.state_size"),
        "linear_value_head_dim": inner // values,
        "linear_conv_kernel_dim": settings.size("ssm.conv_kernel"),
        "gguf_reorders_value_heads": settings.flag("ssm.v_head_reordered", True),
    }


def _qwen3_5_moe(f: _File) -> Json:
    shared = f.settings.size("expert_shared_feed_forward_length")
    own = {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": shared}
    return _qwen3_5(f) | f.experts() | own


def _glm(f: _File, model_type: str) -> Json:
    if "rope.dimension_sections" in f.settings:
        raise f.settings.unsupported("is a GLM with the positions of a vision model")
    return {"partial_rotary_factor": 1} | f.common(model_type, share=0.5)


def _phi3(f: _File) -> Json:
    return f.common("phi3", share=1) | {"sliding_window": f.window()}


def _gemma3(f: _File) -> Json:
    if f.settings.get("final_logit_softcapping"):
        raise f.settings.unsupported("is a Gemma 3 that caps its logits")
    config = f.common("gemma3_text", base=1e6) | f.windows(6)
    local = {"rope_type": "default", "rope_theta": f.settings.number("rope.freq_base_swa", 1e4)}
    # No file holds the scale of the queries. It differs only in the largest model.
    scalar = f.hidden // f.heads if f.layers == _GEMMA3_27B_LAYERS else f.head_dim
    return config | {
        "rope_parameters": {FULL: config["rope_parameters"], SLIDING: local},
        "query_pre_attn_scalar": scalar,
    }


# By the file's general.architecture.
_FAMILIES: dict[str, Callable[[_File], Json]] = {
    "chatglm": lambda f: _glm(f, "glm"),
    "gemma3": _gemma3,
    "glm4": lambda f: _glm(f, "glm4"),
    "llama": _llama,
    "mistral3": _mistral3,
    "phi3": _phi3,
    "qwen2": lambda f: f.common("qwen2"),
    "qwen3": lambda f: f.common("qwen3"),
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5_moe,
    "qwen3moe": _qwen3_moe,
}


def is_gguf(config: Mapping[str, Any]) -> bool:
    return config.get(FORMAT_KEY) == FORMAT


def make_config(header: Header, name: str, read: ReadVector | None = None) -> Json:
    """Without `read`, RoPE's factors are all 1, since a file holds them as tensors."""
    general = Metadata(header.metadata, name, "general.")
    for key in ("type", "architecture"):
        if cause := _NOT_MODELS.get(general.text(key, "")):
            raise ModelError(f"{name} {cause}. Name the model's own GGUF file.")
    if (architecture := general.text("architecture")) not in _FAMILIES:
        raise ModelError(
            f"{name} has the architecture {architecture!r:.80}, which is not supported in GGUF. "
            f"Choose a model of one of these: {', '.join(_FAMILIES)}. Or name its safetensors "
            "checkpoint, which the PyTorch back end may run."
        )
    settings = Metadata(header.metadata, name, f"{architecture}.")
    if not settings.flag("attention.causal", True):
        raise settings.unsupported("is an embedding model that reads in both directions")
    if any(".hadamard." in key for key in header.metadata):
        raise settings.unsupported("has weights that need their inputs rotated (Hadamard)")
    return _FAMILIES[architecture](_File(header, settings, read)) | {FORMAT_KEY: FORMAT}
