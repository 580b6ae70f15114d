"""Tiny GGUF models of random blocks, since the `gguf` package cannot quantize to most types.

Their bytes come from hashes, so they are the same on every machine.
"""

import hashlib
import itertools
import math

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from skipstone.checkpoint.gguf.folder import gguf_folder
from tests.checkpoint.gguf.writer import LLAMA, llama_tensors, write_llama

# For each type: where a block's f16 scale is, and about how large its weights are if that is 1.
# Then, if a second scale follows, the value for it that centers them.
_SCALES = {
    Type.Q4_0: (0, 4.6),
    Type.Q4_1: (0, 4.6, -7.5),
    Type.Q5_0: (0, 9.2),
    Type.Q5_1: (0, 9.2, -15.5),
    Type.Q8_0: (0, 74),
    Type.Q2_K: (80, 14, 1.5),
    Type.Q3_K: (108, 43),
    Type.Q4_K: (0, 260, 7.5),
    Type.Q5_K: (0, 530, 15.5),
    Type.Q6_K: (208, 1370),
    Type.IQ4_NL: (0, 68),
    Type.IQ4_XS: (0, 1260),
    Type.IQ3_S: (0, 150),
}
OWN_CODES = [*list(_SCALES)[:-1], Type.MXFP4]
MIXED = [Type.F16, Type.Q4_K, Type.IQ3_S, Type.Q6_K, Type.IQ3_S]
# Every op is a superblock or two wide, and K, V and the LM head end inside a tile.
CONFIG = LLAMA | {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
}
_GAINS = {"token_embd": 2, "output": 2, "attn_q": 1.5, "attn_k": 1.5}
_GAINS |= {"attn_output": 0.25, "ffn_down": 0.25}


def _hashed(name, count):
    return np.frombuffer(hashlib.shake_256(name.encode()).digest(count), np.uint8).copy()


def _matrix(name, kind, rows, columns):
    spread = _GAINS.get(name.split(".")[-2], 1) / math.sqrt(columns)
    if kind in (Type.F16, Type.F32):
        values = (_hashed(name, rows * columns).reshape(rows, -1) - 127.5) * (spread / 74)
        return gguf.quantize(values.astype(np.float32), kind), kind
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = _hashed(name, rows * columns // weights * size).reshape(-1, size)
    if kind == Type.MXFP4:
        blocks[:, 0] = 127 + math.frexp(spread / 5.8)[1] + blocks[:, 0] % 2
    else:
        at, typical, *second = _SCALES[kind]
        scales = (blocks[:, at : at + 1] / 256 + 0.5) * (spread / typical) * [1, *second]
        blocks[:, at : at + 2 * scales.shape[1]] = scales.astype(np.float16).view(np.uint8)
    return blocks.reshape(rows, -1), kind


def block_tensors(kinds=OWN_CODES, tied=False):
    """The matrices take the types in turn, from the embedding on."""
    tensors, kinds = {}, itertools.cycle(kinds)
    for name, tensor in llama_tensors(CONFIG | {"tie_word_embeddings": tied}).items():
        if isinstance(tensor, tuple):
            tensors[name] = _matrix(name, next(kinds), *tensor[0].shape)
        else:
            tensors[name] = (_hashed(name, len(tensor)) / 256 + 0.5).astype(np.float32)
    return tensors


def write_block_model(file, tensors=None, **options):
    """Write a Llama, and return the folder that opens as its checkpoint."""
    tensors = tensors or block_tensors(**options)
    config = CONFIG | {"tie_word_embeddings": "output.weight" not in tensors}
    return gguf_folder(write_llama(file, tensors=tensors, config=config))
