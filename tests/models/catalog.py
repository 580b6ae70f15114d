"""A tiny random checkpoint of each family, written by transformers.

An entry in FAMILIES gets every test of test_families.py and of tests/test_identical_bits.py.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field

from tests.models.chatglm import republish_as_chatglm
from tests.tiny import CONFIG, write_tokenizer

SIZES = {
    key: CONFIG[key]
    for key in CONFIG
    if key.endswith(("_size", "_layers", "_heads", "_embeddings", "_token_id"))
} | {"pad_token_id": 0}
# Neither a whole number of pages nor of vectors, and far shorter than the tests' sequences.
WINDOW = 21


@dataclass(frozen=True)
class Family:
    model_type: str
    settings: dict = field(default_factory=dict)  # For its config class, on top of SIZES.
    # For a model that also reads images: its model_type, and its settings beside `text_config`.
    wrapper: tuple[str, dict] | None = None
    tune: Callable | None = None  # Changes the model after its weights are drawn.
    # Given transformers' folder and an empty one, writes the model in a format that it cannot.
    republish: Callable | None = None
    q8_kl: float = 0.01  # The most that q8 may diverge.


QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}
# A dense layer between two sparse ones, whose experts are no whole number of tiles.
EXPERTS = {
    "num_hidden_layers": 3,
    "mlp_only_layers": [1],
    "num_experts": 9,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 40,
    "head_dim": 24,
    "norm_topk_prob": True,
}

ALTERNATING = ["sliding_attention", "full_attention", "sliding_attention"]
GLM = {"head_dim": 24, "rope_theta": 20_000.0}
# As in Phi-4-mini. The tests' sequences are longer than the trained length.
PHI = {
    "sliding_window": WINDOW,
    "partial_rotary_factor": 0.75,
    "original_max_position_embeddings": 128,
    "rope_scaling": {
        "type": "longrope",
        "short_factor": [1.0] * 6,
        "long_factor": [1.0, 1.5, 2.0, 2.5, 3.0, 3.5],
    },
}
GEMMA2 = {
    "head_dim": 24,
    "query_pre_attn_scalar": 24,
    "sliding_window": WINDOW,
    "attn_logit_softcapping": 4.0,
    "final_logit_softcapping": 3.0,
}
GEMMA = {
    "head_dim": 40,
    "query_pre_attn_scalar": 28,
    "sliding_window": WINDOW,
    "sliding_window_pattern": 2,
    "rope_theta": 50_000.0,
    "rope_local_base_freq": 500.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1000.0,
    "factor": 4.0,
    "original_max_position_embeddings": 512,
    "llama_4_scaling_beta": 0.1,
}
MINISTRAL3 = {"head_dim": 24, "max_position_embeddings": 2048, "rope_parameters": YARN}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 4,
}
SIGLIP = {"vision_config": VISION, "mm_tokens_per_image": 4}
PIXTRAL = {"vision_config": {"model_type": "pixtral", **VISION}}


def sharpen_routers(model):
    """Rounding swaps experts whose scores nearly tie. Those at the cut should weigh little."""
    for name, weight in model.named_parameters():
        if name.endswith("mlp.gate.weight"):
            weight *= 2


def _remember(model):
    """Heads that forget at very different rates, some over hundreds of tokens."""
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.copy_(weight.new_tensor([-5, -3, -1, 0.5]))
        elif name.endswith("dt_bias"):
            weight.normal_(0, 0.5)
        elif name.endswith("out_proj.weight"):
            weight *= _GAINS["o_proj"]


QWEN3_5 = Family(
    "qwen3_5_text",
    {
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "head_dim": 40,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 20,
        "linear_value_head_dim": 36,
    },
    wrapper=(
        "qwen3_5",
        {
            "vision_config": {
                "depth": 1,
                "hidden_size": 16,
                "num_heads": 1,
                "intermediate_size": 8,
                "out_hidden_size": 8,
                "num_position_embeddings": 4,
            }
        },
    ),
    tune=_remember,
)
SHARED_EXPERT = {
    "num_experts": 9,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 40,
    "shared_expert_intermediate_size": 50,
}
GEMMA4 = {
    "head_dim": 24,
    "global_head_dim": 40,
    "sliding_window": WINDOW,
    "final_logit_softcapping": 3.0,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
        "full_attention": {
            "rope_type": "proportional",
            "rope_theta": 5000.0,
            "partial_rotary_factor": 0.25,
        },
    },
}
# As in E2B. Of the two sliding layers with keys of their own, the later one's are shared.
GEMMA4_SMALL = GEMMA4 | {
    "layer_types": [*ALTERNATING, "sliding_attention", "full_attention"],
    "num_hidden_layers": 5,
    "num_kv_shared_layers": 2,
    "intermediate_size": 100,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 20,
    "vocab_size_per_layer_input": SIZES["vocab_size"],
}
GEMMA4_DENSE = GEMMA4 | {
    "layer_types": ["sliding_attention", "full_attention"],
    "num_hidden_layers": 2,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
}
GEMMA4_EXPERTS = GEMMA4_DENSE | {
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 9,
    "top_k_experts": 4,
    "moe_intermediate_size": 40,
}
GEMMA4_VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "patch_size": 2,
    "position_embedding_size": 4,
}
UNIFIED_ENCODERS = {
    "vision_config": {
        "patch_size": 2,
        "mm_embed_dim": 16,
        "mm_posemb_size": 4,
        "output_proj_dims": 16,
    },
    "audio_config": {"audio_embed_dim": 8},
}
GPT_OSS = {
    "head_dim": 24,
    "sliding_window": WINDOW,
    "intermediate_size": 40,
    "num_local_experts": 9,
    "swiglu_limit": 1.0,  # About a third of the values pass it.
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1000.0,
        "factor": 4.0,
        "original_max_position_embeddings": 128,
        "beta_fast": 8.0,
        "truncate": False,
    },
}


def _tune_gemma4(model):
    for name, weight in model.get_decoder().state_dict().items():
        if name.endswith("q_norm.weight"):
            weight *= 0.2  # Its scores are not divided by the root of the heads' width.
        elif ".post_" in name and name.endswith("norm.weight"):
            weight *= 0.4  # Smaller updates, which the gains below give the other families.
        elif name.endswith(("layer_scalar", "per_expert_scale")):
            weight.uniform_(0.5, 1.2)
        elif name.endswith("router.scale"):
            weight.uniform_(15, 35)  # As in `sharpen_routers`, after a division by sqrt(96).


def _tune_gpt_oss(model):
    for name, weight in model.named_parameters():
        if name.endswith("sinks"):
            weight.uniform_(2, 9)  # Up to the largest scores.
        elif name.endswith("_proj_bias"):
            weight.normal_(0, 0.3)
        elif name.endswith("router.weight"):
            weight *= 2
        elif name.endswith(("q_proj.weight", "k_proj.weight")):
            weight /= 1.14  # YaRN multiplies queries and keys by as much.


FAMILIES = {
    "llama": Family("llama"),
    "mistral": Family("mistral", {"sliding_window": WINDOW, "head_dim": 24}),
    "ministral": Family(
        "ministral", {"sliding_window": WINDOW, "head_dim": 16, "layer_types": ALTERNATING}
    ),
    "mistral3": Family("ministral3", MINISTRAL3, wrapper=("mistral3", PIXTRAL)),
    "glm": Family("glm", GLM),
    "glm4": Family("glm4", GLM),
    "chatglm": Family("glm", GLM, republish=republish_as_chatglm),
    "phi3": Family("phi3", PHI),
    "gemma2": Family("gemma2", GEMMA2),
    "gemma3_text": Family("gemma3_text", GEMMA),
    "gemma3": Family("gemma3_text", GEMMA, wrapper=("gemma3", SIGLIP)),
    "gemma4": Family(
        "gemma4_text",
        GEMMA4_SMALL,
        wrapper=("gemma4", {"vision_config": GEMMA4_VISION}),
        tune=_tune_gemma4,
    ),
    "gemma4_unified": Family(
        "gemma4_unified_text",
        GEMMA4_DENSE,
        wrapper=("gemma4_unified", UNIFIED_ENCODERS),
        tune=_tune_gemma4,
    ),
    "gemma4_moe": Family("gemma4_text", GEMMA4_EXPERTS, tune=_tune_gemma4),
    "gpt_oss": Family("gpt_oss", GPT_OSS, tune=_tune_gpt_oss),
    "qwen2": Family("qwen2", QWEN_WINDOW),
    "qwen3": Family("qwen3", {"head_dim": 24, "tie_word_embeddings": True, **QWEN_WINDOW}),
    "qwen3_moe": Family("qwen3_moe", EXPERTS, tune=sharpen_routers),
    "qwen3_5": QWEN3_5,
    "qwen3_5_moe": Family(
        "qwen3_5_moe_text",
        QWEN3_5.settings | SHARED_EXPERT,
        tune=lambda model: (_remember(model), sharpen_routers(model)),
        q8_kl=0.025,  # Each of its three routers may swap an expert.
    ),
}

# As in tests/tiny.py: attention is sharp, so that a wrong rotation or window shows in the logits.
_GAINS = {"q_proj": 1.5, "k_proj": 1.5, "qkv_proj": 1.5, "o_proj": 0.25, "down_proj": 0.25}


def write_family(family, folder):
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(
        family.model_type, **copy.deepcopy(SIZES | family.settings)
    )
    if family.wrapper:
        kind, settings = copy.deepcopy(family.wrapper)
        config = transformers.AutoConfig.for_model(kind, text_config=config, **settings)
    torch.manual_seed(0)
    model = _auto_class(family).from_config(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            _draw(name.split("."), weight)
        if family.tune:
            family.tune(model)
    model.to(torch.bfloat16).save_pretrained(_own_folder(family, folder))
    if family.republish:
        family.republish(_own_folder(family, folder), folder)
    write_tokenizer(folder)
    return folder


def reference_model(family, folder):
    import torch

    # Only this implementation of attention has a soft cap.
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    return _auto_class(family).from_pretrained(_own_folder(family, folder), **options)


def _own_folder(family, folder):
    return folder / "transformers" if family.republish else folder


def _auto_class(family):
    import transformers

    if family.wrapper:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _draw(path, weight):
    if weight.ndim > 1:
        gains = (gain for part, gain in (_GAINS | {"lm_head": 2}).items() if part in path)
        weight.normal_(0, next(gains, 1) / weight.shape[-1] ** 0.5)
    elif path[-1] == "bias":
        weight.normal_(0, 0.3)
    elif any("norm" in part for part in path):
        # Around the initial value, which is 0 in the families that add 1 to it.
        low = 0 if {"q_norm", "k_norm"} & set(path) else -0.5
        weight += weight.new_empty(weight.shape).uniform_(low, low + 1)
