"""Tiny random models that transformers writes, one for each thing that a model may do."""

import shutil

import torch
from transformers import AutoConfig, AutoModelForCausalLM

SIZES = {
    "vocab_size": 301,
    "hidden_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_PLAIN = {"intermediate_size": 72, "max_position_embeddings": 400}
_GROUPED = {**_PLAIN, "num_key_value_heads": 2}
_WINDOW = {**_GROUPED, "head_dim": 12, "sliding_window": 20}
# By model_type.
BATCHED = {
    "gpt2": {"n_positions": 400, "scale_attn_by_inverse_layer_idx": True},
    "opt": {"ffn_dim": 72, "word_embed_proj_dim": 32, "max_position_embeddings": 400},
    "gemma2": {
        **_WINDOW,
        "query_pre_attn_scalar": 9,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
    },
    "granite": {**_GROUPED, "logits_scaling": 3.0, "attention_multiplier": 0.2},
    "gpt_oss": {**_WINDOW, "num_local_experts": 4, "num_experts_per_tok": 2},  # It has sinks.
    "deepseek_v3": {  # Its keys are wider than its values.
        **_PLAIN,
        "num_key_value_heads": 4,
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8,
        "v_head_dim": 12,
    },
}
SERIAL = {
    "bloom": {},  # ALiBi.
    "mamba": {"state_size": 4},
    "lfm2": {**_GROUPED, "layer_types": ["conv", "full_attention"]},
}


def write_model(folder, kind, tokenizer_from, dtype=torch.float32, **settings):
    """The weights are large enough, and norms and biases uneven enough, for any slip to show."""
    config = AutoConfig.for_model(kind, **SIZES | (BATCHED | SERIAL).get(kind, {}) | settings)
    torch.manual_seed(0)
    network = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for name, weight in network.named_parameters():
            if weight.dim() == 1:
                weight += 0.2 * torch.randn_like(weight)
            elif "A_log" not in name:
                weight.normal_(0, 0.2)
    network.to(dtype).save_pretrained(folder)
    shutil.copy(tokenizer_from / "tokenizer.json", folder)
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    return folder


def reference(folder, **options):
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", **options
    )


@torch.inference_mode()
def logits_of(network, tokens):
    return network(torch.tensor([tokens]), use_cache=False).logits[0]
