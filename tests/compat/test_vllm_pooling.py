"""vLLM's `embed`, `encode` and `score` give what Skipstone's own API does, in vLLM's classes."""

import pytest

import skipstone
from skipstone.compat.vllm import LLM, PoolingParams, TokensPrompt
from tests.tiny import write_tiny_model
from tests.tiny_encoders import write_tiny_encoder
from tests.tiny_pooling import TEXTS, WIDTH, write_embedder, write_modules


@pytest.fixture(scope="module")
def embedders(tmp_path_factory):
    folder = write_embedder(tmp_path_factory.mktemp("embedder"))
    with skipstone.LLM(folder, threads=1, progress=False) as native:
        yield LLM(model=str(folder), runner="pooling", enforce_eager=True), native


def test_embed_and_encode(embedders):
    llm, native = embedders
    outputs = llm.embed([TEXTS[0], TokensPrompt(prompt_token_ids=native.tokenize(TEXTS[1]))])
    assert [each.outputs.embedding for each in outputs] == native.embed(TEXTS[:2]).tolist()
    assert [each.prompt_token_ids for each in outputs] == list(map(native.tokenize, TEXTS[:2]))
    assert (outputs[0].outputs.hidden_size, outputs[0].finished) == (WIDTH, True)
    each_params = [PoolingParams(dimensions=4), PoolingParams(use_activation=False)]
    short, raw = llm.encode(TEXTS[:2], each_params, pooling_task="embed")
    assert short.outputs.data.tolist() == native.embed(TEXTS[0], dimensions=4).tolist()
    assert raw.outputs.data.tolist() == native.embed(TEXTS[1], normalize=False).tolist()
    assert llm.get_tokenizer().encode("a cat") == native.tokenize("a cat")


@pytest.mark.parametrize(
    "options",
    [
        {"truncate_prompt_tokens": 5},
        {"pooling_params": PoolingParams(truncate_prompt_tokens=5)},
        {"tokenization_kwargs": {"truncate_prompt_tokens": 5}},
        {"tokenization_kwargs": {"truncation": True, "max_length": 5}},
    ],
)
def test_each_way_to_ask_for_truncation(embedders, options):
    llm, native = embedders
    (output,) = llm.embed("the cat and " + "a " * 300, **options)
    assert output.prompt_token_ids == native.tokenize("the cat and")


def test_score(embedders, tmp_path):
    llm, native = embedders
    outputs = llm.score("pie", TEXTS)
    assert [each.outputs.score for each in outputs] == native.score("pie", TEXTS).tolist()
    assert outputs[1].prompt_token_ids == native.tokenize("pie") + native.tokenize(TEXTS[1])
    reranker = LLM(write_tiny_encoder(tmp_path, labels=1), task="score")
    raw = reranker.score(["a", "b"], TEXTS[:2], pooling_params=PoolingParams(activation=False))
    with skipstone.LLM(tmp_path, threads=1, progress=False) as native:
        expected = native.score(["a", "b"], TEXTS[:2], activation=False)
    assert [each.outputs.score for each in raw] == expected.tolist()


def test_a_decoder_is_converted_or_keeps_generating(tiny_model, tmp_path):
    for options in ({"runner": "pooling"}, {"convert": "embed"}, {"task": "embed"}):
        assert LLM(tiny_model, **options).embed("Hello")[0].outputs.hidden_size == 96
    llm = LLM(write_modules(write_tiny_model(tmp_path), ("LogitScore", {"true_token_id": 9})))
    assert 0 < llm.score("a", "b")[0].outputs.score < 1
    assert llm.generate("Hello")[0].outputs[0].token_ids
    overrides = {"classifier_from_token": ["no", "yes"], "is_original_qwen3_reranker": True}
    with pytest.raises(skipstone.ModelError, match='"yes" and "no"'):
        LLM(tiny_model, hf_overrides=overrides)


def test_what_cannot_be_honoured_is_named(embedders, tiny_model):
    llm, _ = embedders
    calls = {
        "token_embed": lambda: llm.encode("a", pooling_task="token_embed"),
        "`padding`": lambda: llm.embed("a", tokenization_kwargs={"padding": True}),
        "`lora_request`": lambda: llm.score("a", "b", lora_request=1),
        "generates no text": lambda: llm.generate("a"),
        "generates text": lambda: LLM(tiny_model).embed("a"),
        "different things": lambda: LLM(tiny_model, task="generate", convert="embed"),
        "hf_overrides": lambda: LLM(tiny_model, hf_overrides={"rope_theta": 1}),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()
