"""Rewrites the headers of Ollama's converter, and of older ones, as llama.cpp writes them today."""

import re
from typing import Any

from skipstone.checkpoint.gguf.header import Header
from skipstone.checkpoint.gguf.templates import GEMMA3, default_template

# Ollama keeps the encoders of pictures and sound in the language model's file.
_ENCODERS = ("v.", "a.", "mm.", "model.vision_tower.")
_KEYS = {
    "attention.head_dim": "attention.key_length",
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scale_linear": "rope.scaling.factor",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
_TENSORS = {
    r"\.(ssm_dt)$": r".\1.bias",
    r"\.(attn_sinks)$": r".\1.weight",
    r"\.attn_out\.": ".attn_output.",
    r"\.ffn_gate_inp\.per_expert_scale$": ".ffn_down_exps.scale",
}
# The rows of its fused experts alternate, unlike llama.cpp's. Under this name they are refused.
_GPT_OSS_TENSORS = {r"\.ffn_norm\.": ".post_attention_norm.", "_gate_up_": "_alternating_gate_up_"}
_PRE = "tokenizer.ggml.pre"
_LLAMA3_EOT_ID = 128_009
_GEMMA3_1B_LAYERS, _LARGER_GEMMA3_LAYERS = 26, (34, 48, 62)


def standardize(header: Header) -> Header:
    metadata, renames = dict(header.metadata), _TENSORS
    if metadata.get("general.architecture") == "gptoss":
        metadata = {re.sub(r"^gptoss\.", "gpt-oss.", key): value for key, value in metadata.items()}
        metadata |= {"general.architecture": "gpt-oss", _PRE: "gpt-4o"}
        metadata.setdefault("gpt-oss.rope.scaling.type", "yarn")
        renames = _TENSORS | _GPT_OSS_TENSORS
    architecture = metadata.get("general.architecture")
    if architecture == "gemma3" and _is_ollamas_gemma3(header):
        _complete_gemma3(metadata)
    if architecture == "gemma4" and metadata.get("tokenizer.ggml.model") == "llama":
        metadata["tokenizer.ggml.model"] = "gemma4"
    if template := default_template(metadata):
        metadata.setdefault("tokenizer.chat_template", template)
    if metadata.get(_PRE, "") in ("", "default"):
        metadata[_PRE] = _guess_split(metadata)
    for old, new in _KEYS.items():
        if isinstance(architecture, str) and f"{architecture}.{old}" in metadata:
            metadata.setdefault(f"{architecture}.{new}", metadata[f"{architecture}.{old}"])

    tensors = {}
    for name, info in header.tensors.items():
        if not name.startswith(_ENCODERS):
            for pattern, new in renames.items():
                name = re.sub(pattern, new, name)
            tensors[name] = info._replace(name=name)
    return Header(metadata, tensors)


def _is_ollamas_gemma3(header: Header) -> bool:
    own = ("gemma3.mm.", "gemma3.rope.local.", "gemma3.rope.global.", "tokenizer.ggml.add_padding")
    return (
        "gemma3.attention.layer_norm_rms_epsilon" not in header.metadata
        or any(key.startswith(own) for key in header.metadata)
        or any(name.startswith(_ENCODERS) for name in header.tensors)
    )


def _complete_gemma3(metadata: dict[str, Any]) -> None:
    """Ollama's files lack or misstate some settings, and its engine corrects them by size."""
    metadata.setdefault("tokenizer.chat_template", GEMMA3)
    metadata.setdefault("tokenizer.ggml.add_space_prefix", False)
    layers = metadata.get("gemma3.block_count")
    if layers == _GEMMA3_1B_LAYERS:
        metadata.pop("gemma3.final_logit_softcapping", None)
    elif layers in _LARGER_GEMMA3_LAYERS and metadata.get("gemma3.rope.scaling.type") != "yarn":
        metadata |= {"gemma3.rope.scaling.type": "linear", "gemma3.rope.scaling.factor": 8.0}


def _guess_split(metadata: dict[str, Any]) -> str:
    """Some files of Llama 3 and Mistral do not name their tokenizer's pattern."""
    tokens = metadata.get("tokenizer.ggml.tokens")
    if isinstance(tokens, list) and tokens[_LLAMA3_EOT_ID : _LLAMA3_EOT_ID + 1] == ["<|eot_id|>"]:
        return "llama-bpe"
    return "tekken" if metadata.get("general.architecture") == "mistral3" else "default"
