"""A tiny random Llama in the Hugging Face format, which transformers loads too."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

# No size is a power of two or a multiple of 64, so every kernel meets a ragged edge.
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 301,
    "hidden_size": 96,
    "intermediate_size": 200,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "rope_theta": 1000.0,
    "tie_word_embeddings": False,
    "attention_bias": False,
    "mlp_bias": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]  # Ids 0, 1 and 2.
# After the 256 bytes, each of these is one token, as is each of its prefixes.
WORDS = [" apple", " pie", " the", " and", " ,", "user", "assistant", "system", "Hello", "ing"]
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
DTYPES = {"bf16": ml_dtypes.bfloat16, "f16": np.float16, "f32": np.float32}


def write_tiny_model(folder, *, dtype="bf16", shards=1, seed=0, **config_overrides):
    """Write the model into `folder` and return it. Overrides go into config.json.

    The weights follow the sizes, `head_dim`, `tie_word_embeddings`, `attention_bias` and
    `mlp_bias`. The same seed and shapes give the same weights.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = {**CONFIG, "dtype": np.dtype(DTYPES[dtype]).name, **config_overrides}
    _write_json(folder / "config.json", config)
    _write_json(
        folder / "generation_config.json",
        {key: config[key] for key in ("bos_token_id", "eos_token_id")},
    )
    weights = {name: w.astype(DTYPES[dtype]) for name, w in tiny_weights(config, seed).items()}
    _write_weights(folder, weights, shards)
    write_tokenizer(folder)
    return folder


def write_tokenizer(folder):
    tiny_tokenizer().save(str(folder / "tokenizer.json"))
    _write_json(
        folder / "tokenizer_config.json",
        {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": "<|im_start|>",
            "eos_token": "<|im_end|>",
            "pad_token": "<|endoftext|>",
            "clean_up_tokenization_spaces": False,
            "chat_template": CHAT_TEMPLATE,
        },
    )


def tiny_weights(config, seed=0):
    """Float32 weights by name, scaled so that a mistake anywhere shows in the logits."""
    rng = np.random.default_rng(seed)
    hidden, inner, vocab = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    heads = config["num_attention_heads"]
    kv_heads = config.get("num_key_value_heads") or heads
    head_dim = config.get("head_dim") or hidden // heads
    weights = {}

    def linear(name, rows, columns, gain=1.0, bias=False):
        weights[f"{name}.weight"] = rng.normal(0, gain / columns**0.5, (rows, columns))
        if bias:
            weights[f"{name}.bias"] = rng.normal(0, 0.3 * gain, rows)

    def norm(name):
        weights[f"{name}.weight"] = rng.uniform(0.5, 1.5, hidden)

    linear("model.embed_tokens", vocab, hidden, gain=2.0)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        norm(f"{layer}.input_layernorm")
        # Scores spread by about 2.5, so a few positions take most of the attention. With the usual
        # small weights it would be nearly uniform, and blind to a wrong rotation.
        bias = config["attention_bias"]
        linear(f"{layer}.self_attn.q_proj", heads * head_dim, hidden, 1.5, bias)
        linear(f"{layer}.self_attn.k_proj", kv_heads * head_dim, hidden, 1.5, bias)
        linear(f"{layer}.self_attn.v_proj", kv_heads * head_dim, hidden, 1.0, bias)
        linear(f"{layer}.self_attn.o_proj", hidden, heads * head_dim, 0.25, bias)
        norm(f"{layer}.post_attention_layernorm")
        bias = config["mlp_bias"]
        linear(f"{layer}.mlp.gate_proj", inner, hidden, 1.0, bias)
        linear(f"{layer}.mlp.up_proj", inner, hidden, 1.0, bias)
        linear(f"{layer}.mlp.down_proj", hidden, inner, 0.25, bias)
    norm("model.norm")
    if not config["tie_word_embeddings"]:
        linear("lm_head", vocab, hidden, gain=2.0)
    return {name: weight.astype(np.float32) for name, weight in weights.items()}


def tiny_tokenizer():
    """Byte-level BPE that adds no BOS. It has a few tokens fewer than the logits have columns."""
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokens = [*SPECIAL_TOKENS, *sorted(byte_level.alphabet())]
    merges = []
    for word in WORDS:
        [(spelling, _)] = byte_level.pre_tokenize_str(word)
        for end in range(2, len(spelling) + 1):
            if spelling[:end] not in tokens:
                tokens.append(spelling[:end])
                merges.append((spelling[: end - 1], spelling[end - 1]))
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=True))
    tokenizer.pre_tokenizer = byte_level
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    return tokenizer


def _write_weights(folder, weights, shards):
    metadata = {"format": "pt"}
    if shards == 1:
        save_file(weights, folder / "model.safetensors", metadata)
        return
    weight_map = {}
    for shard in range(shards):
        file = f"model-{shard + 1:05}-of-{shards:05}.safetensors"
        names = list(weights)[shard::shards]
        save_file({name: weights[name] for name in names}, folder / file, metadata)
        weight_map |= dict.fromkeys(names, file)
    size = sum(weight.nbytes for weight in weights.values())
    _write_json(
        folder / "model.safetensors.index.json",
        {"metadata": {"total_size": size}, "weight_map": weight_map},
    )


def _write_json(file, value):
    file.write_text(json.dumps(value, indent=2))
