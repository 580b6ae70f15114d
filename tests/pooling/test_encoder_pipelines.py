"""Encoders give what sentence-transformers gives, from the files of its old and new versions."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.tiny_encoders import write_tiny_encoder
from tests.tiny_pooling import (
    MEAN,
    NORMALIZE,
    PROMPTS,
    TEXTS,
    WIDTH,
    assert_close,
    change_json,
    dense,
    write_embedder,
    write_modules,
)

MODES = ["weightedmean", "cls", "max", "mean", "mean_sqrt_len_tokens", "lasttoken"]
FLAGS = {"pooling_mode_max_tokens": True, "pooling_mode_cls_token": True}
PAIRS = [(query, document) for query in TEXTS[:2] for document in [*TEXTS, ""]]


def pooling(**settings):
    return "Pooling", {"word_embedding_dimension": WIDTH, **settings}


PIPELINES = {
    "mean": [MEAN],
    "old flags": [pooling(**FLAGS, pooling_mode_mean_tokens=False), NORMALIZE],
    "no flag": [pooling(pooling_mode_cls_token=False)],
    "every mode": [pooling(pooling_mode=MODES)],
    "without the prompt": [pooling(pooling_mode=MODES, include_prompt=False)],
    "dense": [MEAN, dense(WIDTH, 50), dense(50, 30, "Identity", bias=False), NORMALIZE],
    "residuals": [
        MEAN,
        dense(WIDTH, WIDTH, "ReLU", use_residual=True),
        dense(WIDTH, 20, "GELU", use_residual=True),
    ],
    "norms": [
        MEAN,
        ("LayerNorm", {"dimension": WIDTH}),
        ("Dropout", {"dropout": 0.5}),
        NORMALIZE,
        dense(WIDTH, 9, "Identity"),
    ],
}


@pytest.mark.parametrize("name", PIPELINES)
def test_the_stages_are_followed_in_the_old_files_and_in_the_new(tmp_path, load, name):
    old = write_embedder(tmp_path / "old", *PIPELINES[name], model=PROMPTS)
    reference = SentenceTransformer(str(old), device="cpu")
    reference.save(str(new := tmp_path / "new"), create_model_card=False)
    assert ".models." not in (new / "modules.json").read_text()
    for llm in map(load, (old, new)):
        for options in ({}, {"prompt_name": "query"}, {"prompt": "a b c "}):
            assert_close(llm.embed(TEXTS, **options), reference.encode(TEXTS, **options))


def test_a_transformer_in_a_subfolder_with_pickled_dense_weights(tmp_path, load):
    write_embedder(
        tmp_path, MEAN, dense(WIDTH, 8), inside="0_Transformer", transformer={"max_seq_length": 9}
    )
    (tmp_path / "config.json").write_text('{"__version__": "1.0.2"}')
    stored = tmp_path / "2_Dense" / "model.safetensors"
    torch.save(load_file(stored), stored.with_name("pytorch_model.bin"))
    stored.unlink()
    expected = SentenceTransformer(str(tmp_path), device="cpu").encode(TEXTS)
    assert_close(load(tmp_path).embed(TEXTS, truncate=True), expected)


@pytest.mark.parametrize("model_type", ["xlm-roberta", "mpnet", "modernbert"])
def test_a_bare_encoder_is_mean_pooled_at_its_whole_context(tmp_path, load, model_type):
    write_tiny_encoder(tmp_path, model_type)
    texts, reference = [*TEXTS, "a " * 300], SentenceTransformer(str(tmp_path), device="cpu")
    llm = load(tmp_path)
    assert llm.max_model_len == reference.max_seq_length
    assert_close(llm.embed(texts, truncate=True), reference.encode(texts))


def test_the_default_prompt_lower_casing_and_the_saved_dimensions(tmp_path, load):
    model = PROMPTS | {"default_prompt_name": "passage", "truncate_dim": 24}
    write_embedder(tmp_path, MEAN, transformer={"do_lower_case": True}, model=model)
    saved = json.loads((tmp_path / "tokenizer.json").read_text())
    change_json(tmp_path / "tokenizer.json", normalizer=saved["normalizer"] | {"lowercase": False})
    llm, reference = load(tmp_path), SentenceTransformer(str(tmp_path), device="cpu")
    for options in ({}, {"prompt": ""}):
        assert_close(llm.embed(TEXTS, **options), reference.encode(TEXTS, **options))
    assert llm.embed("Hello").tolist() == llm.embed("hello").tolist()
    assert llm.embed("a").shape == (24,)


def test_dimensions_are_cut_before_normalizing(embedder_folder, load):
    reference = SentenceTransformer(str(embedder_folder), device="cpu")
    expected = reference.encode(TEXTS, truncate_dim=10, normalize_embeddings=True)
    assert_close(load(embedder_folder).embed(TEXTS, dimensions=10), expected)


def test_an_embedder_scores_by_the_cosine_with_each_sides_prompt(embedder_folder, load):
    reference = SentenceTransformer(str(embedder_folder), device="cpu")
    queries, documents = zip(*PAIRS, strict=True)
    left = reference.encode(list(queries), prompt_name="query")
    right = reference.encode(list(documents), prompt_name="passage")
    assert_close(load(embedder_folder).score(queries, documents), (left * right).sum(1))


ACTIVATIONS = [
    {},
    {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"},
    {"sentence_transformers": {"activation_fn": "torch.nn.modules.linear.Identity"}},
]


@pytest.mark.parametrize("settings", ACTIVATIONS)
@pytest.mark.parametrize("model_type", ["bert", "xlm-roberta"])
def test_a_cross_encoder_has_its_own_activation(tmp_path, load, model_type, settings):
    old = write_tiny_encoder(tmp_path / "old", model_type, labels=1, **settings)
    reference, pairs = CrossEncoder(str(old), device="cpu"), [*PAIRS, ("a " * 99, "the " * 200)]
    reference.save(str(new := tmp_path / "new"), create_model_card=False)
    for llm in map(load, (old, new)):
        assert_close(llm.score(*zip(*pairs, strict=True), truncate=True), reference.predict(pairs))
    logits = reference.predict([TEXTS[:2]], activation_fn=torch.nn.Identity())
    assert_close(llm.score(*TEXTS[:2], activation=False), logits)
    assert_close(llm.score(*TEXTS[:2], activation=True), 1 / (1 + np.exp(-logits)))


def test_a_cross_encoder_whose_classifier_is_made_of_modules(tmp_path, load):
    stages = pooling(pooling_mode="cls"), dense(WIDTH, 1, "Identity", module_output_name="scores")
    model = PROMPTS | {"model_type": "CrossEncoder", "default_prompt_name": "query"}
    write_modules(write_tiny_encoder(tmp_path), *stages, model=model)
    expected = CrossEncoder(str(tmp_path), device="cpu").predict(PAIRS)
    assert_close(load(tmp_path).score(*zip(*PAIRS, strict=True)), expected)


def test_a_cross_encoder_can_be_asked_to_embed(reranker_folder, load):
    expected = SentenceTransformer(str(reranker_folder), device="cpu").encode(TEXTS)
    assert_close(load(reranker_folder, task="embed").embed(TEXTS), expected)
