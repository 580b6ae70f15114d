"""What transformers calls each of a GGUF file's tensors."""

from collections.abc import Mapping


def _modules(names: Mapping[str, str], suffixes: str = "weight") -> dict[str, str]:
    return {f"{a}.{end}": f"{b}.{end}" for a, b in names.items() for end in suffixes.split()}


# The tensors that belong to no layer.
OUTER = _modules(
    {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
)
GEMMA4_OUTER = _modules(
    {
        "per_layer_token_embd": "model.embed_tokens_per_layer",
        "per_layer_model_proj": "model.per_layer_model_projection",
        "per_layer_proj_norm": "model.per_layer_projection_norm",
    }
)
# Those of a prediction head that are outside its layer, though the file names them as within it.
PREDICTION_HEAD = _modules(
    {
        "nextn.eh_proj": "mtp.fc",
        "nextn.enorm": "mtp.pre_fc_norm_embedding",
        "nextn.hnorm": "mtp.pre_fc_norm_hidden",
        "nextn.shared_head_norm": "mtp.norm",
    }
)

_QKV = {f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"}
_MLP = {f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")}
_OUT = {"attn_output": "self_attn.o_proj"}
_FIRST_NORM = {"attn_norm": "input_layernorm"}
_NORMS = _FIRST_NORM | {"ffn_norm": "post_attention_layernorm"}
_QK_NORMS = {f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"}
_FUSED_MLP = {"ffn_up": "mlp.gate_up_proj", "ffn_down": "mlp.down_proj"}
# A name with {} is a stack, with a matrix for each expert.
_EXPERTS = {f"ffn_{p}_exps": f"mlp.experts.{{}}.{p}_proj" for p in ("gate", "up", "down")}

_ATTENTION = _modules(_QKV | _OUT, "weight bias")
_LLAMA = _ATTENTION | _modules(_MLP, "weight bias") | _modules(_NORMS)
_QWEN3_ATTENTION = _ATTENTION | _modules(_NORMS | _QK_NORMS)
_QWEN3 = _QWEN3_ATTENTION | _modules(_MLP)
_MOE = _modules(_EXPERTS | {"ffn_gate_inp": "mlp.gate"})
_GLM = _modules(_QKV, "weight bias") | _modules(_OUT | _NORMS | _FUSED_MLP)
_GEMMA2 = (
    _ATTENTION
    | _modules(_MLP | _FIRST_NORM)
    | _modules(
        {
            "post_attention_norm": "post_attention_layernorm",
            "ffn_norm": "pre_feedforward_layernorm",
            "post_ffw_norm": "post_feedforward_layernorm",
        }
    )
)
_GEMMA3 = _GEMMA2 | _modules(_QK_NORMS)
_GEMMA4 = (
    _GEMMA3
    | _modules({key: name.removeprefix("mlp.") for key, name in _EXPERTS.items()})
    | _modules(
        {
            "ffn_gate_inp": "router.proj",
            "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
            "post_ffw_norm_1": "post_feedforward_layernorm_1",
            "post_ffw_norm_2": "post_feedforward_layernorm_2",
            "inp_gate": "per_layer_input_gate",
            "proj": "per_layer_projection",
            "post_norm": "post_per_layer_input_norm",
        }
    )
    | {"ffn_gate_inp.scale": "router.scale", "ffn_down_exps.scale": "router.per_expert_scale"}
    | {"layer_output_scale.weight": "layer_scalar"}
)
_GPT_OSS = (
    _ATTENTION
    | _modules(_FIRST_NORM | {"post_attention_norm": "post_attention_layernorm"})
    | _modules(_EXPERTS | {"ffn_gate_inp": "mlp.router"}, "weight bias")
    | {"attn_sinks.weight": "self_attn.sinks"}
)
_QWEN3_5 = (
    _ATTENTION
    | _modules(_FIRST_NORM | _QK_NORMS | {"post_attention_norm": "post_attention_layernorm"})
    | {"ssm_a": "linear_attn.A_log", "ssm_dt.bias": "linear_attn.dt_bias"}
    | _modules(
        {
            "attn_qkv": "linear_attn.in_proj_qkv",
            "attn_gate": "linear_attn.in_proj_z",
            "ssm_alpha": "linear_attn.in_proj_a",
            "ssm_beta": "linear_attn.in_proj_b",
            "ssm_conv1d": "linear_attn.conv1d",
            "ssm_norm": "linear_attn.norm",
            "ssm_out": "linear_attn.out_proj",
        }
    )
)
_SHARED_EXPERT = _modules(
    {f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")}
    | {"ffn_gate_inp_shexp": "mlp.shared_expert_gate"}
)

# By model_type: the tensors of a layer, less `blk.N.` and `model.layers.N.`.
LAYERS = {
    "gemma2": _GEMMA2,
    "gemma3_text": _GEMMA3,
    "gemma4_text": _GEMMA4,
    "glm": _GLM,
    "glm4": _GLM
    | _modules(
        {"post_attention_norm": "post_self_attn_layernorm", "post_ffw_norm": "post_mlp_layernorm"}
    ),
    "gpt_oss": _GPT_OSS,
    "llama": _LLAMA,
    "ministral3": _LLAMA,
    "phi3": _modules({"attn_qkv": "self_attn.qkv_proj"} | _OUT | _NORMS | _FUSED_MLP),
    "qwen2": _modules(_QKV, "weight bias") | _modules(_OUT | _MLP | _NORMS),
    "qwen3": _QWEN3,
    "qwen3_5_moe_text": _QWEN3_5 | _MOE | _SHARED_EXPERT,
    "qwen3_5_text": _QWEN3_5 | _modules(_MLP),
    "qwen3_moe": _QWEN3_ATTENTION | _MOE,
}
