"""The config.json of the checkpoint that a GGUF file was converted from."""

from collections.abc import Callable, Mapping
from typing import Any

from skipstone.checkpoint.gguf.header import Header
from skipstone.checkpoint.gguf.metadata import Metadata
from skipstone.checkpoint.gguf.rope import ReadVector
from skipstone.checkpoint.gguf.sizes import FULL, LINEAR, SLIDING, Json, Sizes, fraction
from skipstone.errors import ModelError

FORMAT_KEY, FORMAT = "weights_format", "gguf"
_GEMMA2_27B_LAYERS, _GEMMA3_27B_LAYERS = 46, 62
_MAX_VALUE_HEADS = 1024  # Qwen3.5 has at most 64.
_STILL = 1e20  # A frequency with at least this divisor is meant to be 0.
_NOT_MODELS = {
    **dict.fromkeys(("clip", "mmproj"), "is a vision projector (mmproj), not a language model"),
    "adapter": "is a LoRA adapter in GGUF, and adapters are read only in PEFT's format",
    "imatrix": "is an importance matrix (imatrix), not a language model",
    "controlvector": "is a control vector, not a language model",
}


def _llama(f: Sizes) -> Json:
    """Also Mistral, whose sliding window the converter leaves out."""
    if f.settings.count("expert_count", 0):
        raise f.settings.unsupported("is a mixture of experts of Mixtral's kind")
    return f.common("llama") | {"mlp_bias": bool(f.find("ffn_up.bias"))}


def _mistral3(f: Sizes) -> Json:
    config = _llama(f)
    if f.settings.get("attention.temperature_scale"):
        trained = f.settings.size("rope.scaling.original_context_length")
        config["rope_parameters"]["original_max_position_embeddings"] = trained
        config |= {"model_type": "ministral3", "sliding_window": None}
    return config


def _qwen3_moe(f: Sizes) -> Json:
    return f.common("qwen3_moe") | f.experts() | {"norm_topk_prob": True}


def _qwen3_5(f: Sizes) -> Json:
    settings, key = f.settings, "attention.recurrent_layers"
    if key in settings:
        recurrent = settings.per_layer(key, f.layers)
    elif 0 in f.kv_heads():
        recurrent = [not count for count in f.kv_heads()]
    else:
        every = settings.size("full_attention_interval", 4)
        recurrent = [(layer + 1) % every for layer in range(f.layers)]
    if all(recurrent):
        raise settings.unsupported("has no layer of full attention")
    keys = settings.size("ssm.group_count")
    values = settings.size("ssm.time_step_rank", maximum=_MAX_VALUE_HEADS)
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


def _qwen3_5_moe(f: Sizes) -> Json:
    shared = f.settings.size("expert_shared_feed_forward_length")
    own = {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": shared}
    return _qwen3_5(f) | f.experts() | own


def _glm(f: Sizes, model_type: str) -> Json:
    if "rope.dimension_sections" in f.settings:
        raise f.settings.unsupported("is a GLM with the positions of a vision model")
    return {"partial_rotary_factor": 1} | f.common(model_type, share=0.5)


def _phi3(f: Sizes) -> Json:
    return f.common("phi3", share=1) | {"sliding_window": f.window()}


def _gemma2(f: Sizes) -> Json:
    # No file holds the scale of the queries. It differs only in the largest model.
    scalar = f.hidden // f.heads if f.layers == _GEMMA2_27B_LAYERS else f.head_dim
    config = f.common("gemma2") | {"query_pre_attn_scalar": scalar}
    caps = ("attn_logit_softcapping", "final_logit_softcapping")
    # What early files leave out has the published models' values, which are the defaults.
    config |= {key: f.settings.number(key) for key in caps if key in f.settings}
    return config | (f.windows(2) if f.window() else {})


def _gemma3(f: Sizes) -> Json:
    if f.settings.get("final_logit_softcapping"):
        raise f.settings.unsupported("is a Gemma 3 that caps its logits")
    config = f.common("gemma3_text", base=1e6) | f.windows(6)
    # No file holds the scale of the queries. It differs only in the largest model.
    scalar = f.hidden // f.heads if f.layers == _GEMMA3_27B_LAYERS else f.head_dim
    return config | {
        "rope_parameters": {FULL: config["rope_parameters"], SLIDING: _local_rope(f)},
        "query_pre_attn_scalar": scalar,
    }


def _gemma4(f: Sizes) -> Json:
    settings, config = f.settings, f.common("gemma4_text", base=1e6) | f.windows(6)
    kinds, kv_heads = config["layer_types"], f.kv_heads()
    if kinds[0] != SLIDING or kinds[-1] != FULL:
        raise settings.unsupported("is a Gemma 4 whose first layer is global or last layer is not")
    wide = {"head_dim": f.head_dim, "num_key_value_heads": kv_heads[-1]}
    first = f"blk.{kinds.index(FULL)}.attn_"
    table = f.tensors.get("per_layer_token_embd.weight")
    config |= {
        "head_dim": f.even_size("attention.key_length_swa"),
        "num_key_value_heads": kv_heads[0],
        "per_layer_config": {str(at): wide for at, kind in enumerate(kinds) if kind == FULL},
        "attention_k_eq_v": f"{first}k.weight" in f.tensors and f"{first}v.weight" not in f.tensors,
        "num_kv_shared_layers": settings.count("attention.shared_kv_layers", 0),
        "use_double_wide_mlp": len(set(settings.per_layer("feed_forward_length", f.layers))) > 1,
        "hidden_size_per_layer_input": settings.count("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": table.shape[0] if table else config["vocab_size"],
        "rope_parameters": {
            FULL: _proportional(config["rope_parameters"]),
            SLIDING: _local_rope(f),
        },
    }
    if settings.get("final_logit_softcapping"):
        config["final_logit_softcapping"] = settings.number("final_logit_softcapping")
    if settings.count("expert_count", 0):
        config |= f.experts() | {"enable_moe_block": True}
        config["top_k_experts"] = config.pop("num_experts_per_tok")
    return config


def _local_rope(f: Sizes) -> Json:
    return {"rope_type": "default", "rope_theta": f.settings.number("rope.freq_base_swa", 1e4)}


def _proportional(rope: Json) -> Json:
    """The pairs that do not turn are stored with a huge divisor. Usually a quarter do turn."""
    divisors = rope.get("long_factor", [1, _STILL, _STILL, _STILL])
    turning = divisors.count(1)
    if not turning or any(divisor < _STILL for divisor in divisors[turning:]):
        return rope
    share = fraction(2 * turning, 2 * len(divisors))
    return {
        "rope_type": "proportional",
        "rope_theta": rope["rope_theta"],
        "partial_rotary_factor": share,
    }


def _gpt_oss(f: Sizes) -> Json:
    config = f.common("gpt_oss", base=150_000) | f.experts() | f.windows(2)
    config["intermediate_size"] = config.pop("moe_intermediate_size")
    config["rope_parameters"].setdefault("truncate", False)  # Older files do not say.
    return config


# By the file's general.architecture.
_FAMILIES: dict[str, Callable[[Sizes], Json]] = {
    "chatglm": lambda f: _glm(f, "glm"),
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "glm4": lambda f: _glm(f, "glm4"),
    "gpt-oss": _gpt_oss,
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
    if "bert" in (architecture := general.text("architecture")) or "embedding" in architecture:
        raise ModelError(
            f"{name} is an embedder or a reranker ({architecture!r:.80}), and those are not read "
            "from GGUF. Name its safetensors checkpoint, such as "
            "sentence-transformers/all-MiniLM-L6-v2."
        )
    if architecture not in _FAMILIES:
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
    return _FAMILIES[architecture](Sizes(header, settings, read)) | {FORMAT_KEY: FORMAT}
