"""A tiny random checkpoint of each family, written by transformers.

An entry in FAMILIES gets every test of test_families.py and of tests/test_identical_bits.py.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field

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


def sharpen_routers(model):
    """Rounding swaps experts whose scores nearly tie. Those at the cut should weigh little."""
    for name, weight in model.named_parameters():
        if name.endswith("mlp.gate.weight"):
            weight *= 2


FAMILIES = {
    "llama": Family("llama"),
    "qwen2": Family("qwen2", QWEN_WINDOW),
    "qwen3": Family("qwen3", {"head_dim": 24, "tie_word_embeddings": True, **QWEN_WINDOW}),
    "qwen3_moe": Family("qwen3_moe", EXPERTS, tune=sharpen_routers),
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
    model.to(torch.bfloat16).save_pretrained(folder)
    write_tokenizer(folder)
    return folder


def reference_model(family, folder):
    import torch

    return _auto_class(family).from_pretrained(folder, dtype=torch.float32)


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
