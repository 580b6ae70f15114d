"""Tiny embedders and rerankers with sentence-transformers' files, written without that library."""

import json

import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, processors

from tests.tiny import write_tiny_model
from tests.tiny_encoders import SIZES, draw_weights, write_tiny_encoder

WIDTH = SIZES["hidden_size"]
TEXTS = ["the cat", "Hello, World!", "a dog and the apple pie " * 4, " two  spaces\n", "x"]
PROMPTS = {"prompts": {"query": "query: ", "passage": "passage: "}}
MEAN = ("Pooling", {"word_embedding_dimension": WIDTH, "pooling_mode_mean_tokens": True})
LAST = ("Pooling", {"word_embedding_dimension": 96, "pooling_mode_lasttoken": True})
NORMALIZE = ("Normalize", None)


def dense(inputs, outputs, activation="Tanh", **settings):
    sizes = {"in_features": inputs, "out_features": outputs}
    return "Dense", {**sizes, "activation_function": f"torch.nn.{activation}", **settings}


def write_json(file, value):
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps(value, indent=2))


def change_json(file, **changes):
    write_json(file, json.loads(file.read_text()) | changes)


def write_modules(folder, *stages, transformer=None, model=None, inside=""):
    """As version 2 saved them. Each stage is a class's name and its config, or None for no file."""
    listed = [("Transformer", inside)]
    for index, (kind, config) in enumerate(stages, 1):
        listed.append((kind, path := f"{index}_{kind}"))
        if config is not None:
            write_json(folder / path / "config.json", config)
        if shapes := _shapes(kind, config):
            weights = {name: draw_weights(name, shape, index) for name, shape in shapes.items()}
            save_file(weights, folder / path / "model.safetensors")
    package = "sentence_transformers.models"
    entries = [
        {"idx": index, "name": str(index), "path": path, "type": f"{package}.{kind}"}
        for index, (kind, path) in enumerate(listed)
    ]
    write_json(folder / "modules.json", entries)
    if transformer:
        write_json(folder / inside / "sentence_bert_config.json", transformer)
    if model:
        write_json(folder / "config_sentence_transformers.json", model)
    return folder


def write_embedder(folder, *stages, inside="", **settings):
    write_tiny_encoder(folder / inside)
    return write_modules(folder, *stages or (MEAN, NORMALIZE), inside=inside, **settings)


def write_decoder_embedder(folder, *stages, tied=True, **settings):
    """As Qwen3-Embedding is saved: no `model.` prefix, no LM head, and a closing token."""
    write_tiny_model(folder, dtype="f32", tie_word_embeddings=tied)
    weights = load_file(file := folder / "model.safetensors")
    weights.pop("lm_head.weight", None)
    save_file({name.removeprefix("model."): each for name, each in weights.items()}, file)
    tokenizer, end = Tokenizer.from_file(str(folder / "tokenizer.json")), "<|endoftext|>"
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"$A {end}", pair=f"$A $B {end}", special_tokens=[(end, 0)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    return write_modules(folder, *stages or (LAST, NORMALIZE), **settings)


def assert_close(found, expected, tolerance=1e-4):
    expected = np.asarray(expected, np.float32)
    assert (found.dtype, found.shape) == (np.float32, expected.shape)
    np.testing.assert_allclose(found, expected, atol=tolerance * max(1, np.abs(expected).max()))


def _shapes(kind, config):
    if kind == "LayerNorm":
        return dict.fromkeys(("norm.weight", "norm.bias"), (config["dimension"],))
    if kind != "Dense":
        return {}
    matrix = (config["out_features"], config["in_features"])
    shapes = {"linear.weight": matrix}
    if config.get("bias", True):
        shapes["linear.bias"] = matrix[:1]
    if config.get("use_residual") and matrix[0] != matrix[1]:
        shapes["residual.weight"] = matrix
    return shapes
