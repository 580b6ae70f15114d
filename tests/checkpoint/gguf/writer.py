"""Writes tiny GGUF files with the `gguf` package's own writer, names and quantizers."""

import json

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from tests.tiny import CHAT_TEMPLATE, CONFIG, SPECIAL_TOKENS, tiny_tokenizer, tiny_weights

# Rows are whole blocks of 32.
LLAMA = CONFIG | {"intermediate_size": 160}
# The least that a file must hold to count as a model.
FIRST = {
    "token_embd.weight": np.zeros((301, 96), "f2"),
    "blk.0.attn_norm.weight": np.ones(96, "f4"),
}


def write_gguf(file, metadata, tensors, **options):
    """A tensor is an array, or a pair of its bytes and its type. A setting of None is left out."""
    writer = gguf.GGUFWriter(file, metadata["general.architecture"], **options)
    for key, value in metadata.items():
        if key != "general.architecture" and value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        if tensor is not None:
            data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
            writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


def tokenizer_metadata():
    """That of tests/tiny.py, padded to the embedding's rows as the converter pads it."""
    saved = json.loads(tiny_tokenizer().to_str())["model"]
    tokens = sorted(saved["vocab"], key=saved["vocab"].get)
    types = [3 if token in SPECIAL_TOKENS else 1 for token in tokens]
    padding = range(len(tokens), CONFIG["vocab_size"])
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": [*tokens, *(f"[PAD{id_}]" for id_ in padding)],
        "tokenizer.ggml.token_type": types + [5] * len(padding),
        "tokenizer.ggml.merges": [" ".join(pair) for pair in saved["merges"]],
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.chat_template": CHAT_TEMPLATE,
    }


def model_metadata(architecture, config, **more):
    """`more` are further settings of the architecture."""
    settings = {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config.get("intermediate_size"),
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "rope.freq_base": config.get("rope_theta"),
    }
    own = {f"{architecture}.{key}": value for key, value in (settings | more).items()}
    return {"general.architecture": architecture, **own, **tokenizer_metadata()}


def renamed(weights, architecture, layers):
    names = gguf.get_tensor_name_map(architecture, layers)
    return {names.get_name(name, (".weight", ".bias")): value for name, value in weights.items()}


def llama_tensors(config=LLAMA, kind=Type.F32):
    """The weights of `write_tiny_model`, with each matrix stored as `kind`."""
    dim = config["hidden_size"] // config["num_attention_heads"]
    tensors = renamed(tiny_weights(config), gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in tensors.items():
        if ".attn_q." in name or ".attn_k." in name:
            halves = weight.reshape(-1, 2, dim // 2, *weight.shape[1:])
            tensors[name] = halves.swapaxes(1, 2).reshape(weight.shape)
    return {n: (gguf.quantize(w, kind), kind) if w.ndim == 2 else w for n, w in tensors.items()}


def write_llama(file, metadata=None, tensors=None, config=LLAMA, kind=Type.F32, **options):
    """`metadata` and `tensors` are changes."""
    metadata = model_metadata("llama", config) | (metadata or {})
    return write_gguf(file, metadata, llama_tensors(config, kind) | (tensors or {}), **options)


def random_blocks(kind, rows, columns, seed=0):
    """Random bytes, which the package cannot quantize to, in which every weight is finite."""
    rng, (block, size) = np.random.default_rng(seed), gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(256, size=(rows * columns // block, size), dtype=np.uint8)
    with np.errstate(all="ignore"):
        while (bad := ~np.isfinite(gguf.dequantize(blocks, kind)).all(1)).any():
            blocks[bad] = rng.integers(256, size=(bad.sum(), size), dtype=np.uint8)
    return blocks.reshape(rows, -1), kind
