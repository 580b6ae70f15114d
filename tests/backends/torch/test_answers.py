"""The PyTorch back end against transformers reading each whole text in one call."""

import random
import weakref
from contextlib import closing

import numpy as np
import pytest
import torch

from skipstone import LLM
from skipstone.backends.cpu.runtime import open_runtime
from skipstone.backends.torch import loading
from skipstone.backends.torch.backend import TorchBackend
from skipstone.backends.torch.linear import CoreLinear
from skipstone.cache.store import Span
from skipstone.checkpoint.reader import Checkpoint
from skipstone.load_options import LoadOptions
from tests.backends.torch.zoo import BATCHED, SERIAL, logits_of, reference, write_model

GREEDY = {"temperature": 0, "ignore_eos": True}


def load(folder, **options):
    usual = {"backend": "torch", "threads": 1, "kv_cache_tokens": 2048, "progress": False}
    return LLM(folder, **usual | options)


def open_backend(folder, **options):
    return TorchBackend(Checkpoint(folder), LoadOptions(threads=1, **options), lambda *_: None)


def words(count, seed=0):
    return random.Random(seed).choices(range(3, 280), k=count)


def assert_greedy_and_scored(network, result):
    """Every token of each choice is the likeliest, and has its true log-probability."""
    prompt = list(result.prompt_token_ids)
    for choice in result.choices:
        rows = logits_of(network, [*prompt, *choice.token_ids])[len(prompt) - 1 : -1]
        assert rows.argmax(-1).tolist() == list(choice.token_ids)
        wanted = rows.log_softmax(-1).max(-1).values
        np.testing.assert_allclose([each.logprob for each in choice.logprobs], wanted, atol=2e-4)


@pytest.mark.parametrize("kind", [*BATCHED, *SERIAL])
def test_a_ragged_batch_matches_transformers(zoo, kind, caplog):
    network, prompts = reference(zoo(kind)), [words(count, count) for count in (1, 70, 33)]
    with load(zoo(kind)) as llm:
        results = llm.generate(prompts, max_tokens=6, logprobs=0, prompt_logprobs=0, **GREEDY)
        again = llm.generate([*prompts[1][:50], 7, 8], max_tokens=3, n=2, logprobs=0, **GREEDY)
        states = llm.hidden_states(prompts[2], [0, 1, 2])
    for result in (*results, again):
        assert_greedy_and_scored(network, result)
    scores = logits_of(network, prompts[1]).log_softmax(-1)[range(69), prompts[1][1:]]
    got = [each.logprob for each in results[1].prompt_logprobs[1:]]
    np.testing.assert_allclose(got, scores, atol=2e-4)

    # A hit that ends inside a page, which is copied.
    assert again.usage.cached_tokens == (50 if kind in BATCHED else 0)
    assert ("one sequence at a time" in caplog.text) == (kind in SERIAL)

    with torch.inference_mode():
        recorded = network(torch.tensor([prompts[2]]), output_hidden_states=True).hidden_states
    for layer in (0, 1):
        # Mamba records what leaves each layer, and the others what enters.
        np.testing.assert_allclose(
            states[:, layer + (kind == "mamba")], recorded[layer][0], atol=2e-4
        )
    if kind == "gpt2":  # The last is taken before the final norm.
        normed = network.transformer.ln_f(torch.from_numpy(states[:, 2])).detach()
        np.testing.assert_allclose(normed, recorded[2][0], atol=2e-4)


@pytest.mark.parametrize("kind", ["gemma2", "gpt2", "bloom", "lfm2"])
def test_any_mix_of_spans_forks_truncations_and_rejected_drafts(zoo, kind):
    network, rng = reference(zoo(kind)), random.Random(1)
    with closing(open_backend(zoo(kind), kv_cache_tokens=4096)) as backend:
        store, texts = backend.state, {}
        for _ in range(3):
            texts[store.create()[0]] = []
        for step in range(16):
            spans = []
            for state in rng.sample(sorted(texts), 3):
                start = len(texts[state])
                count = 260 if not (step or spans) else rng.choice([1, 1, 1, 3, 3, 9])
                assert store.reserve(state, start + count)
                spans.append(Span(state, start, words(count, rng.random()), rng.randint(1, count)))
            got = backend.head(backend.forward(spans).hidden)
            wanted = [logits_of(network, texts[s.state] + s.tokens)[-s.outputs :] for s in spans]
            np.testing.assert_allclose(got, torch.cat(wanted), atol=3e-4)

            for span in spans:
                texts[span.state] += span.tokens[: rng.choice([1, 300, 300]) if step else None]
                store.commit(span.state, texts[span.state], len(texts[span.state]))
            state = rng.choice(sorted(texts))
            if step % 3 == 1:
                texts[store.fork(state)] = texts[state].copy()
            elif step % 5 == 3:
                del texts[state][-5:]
                store.truncate(state, len(texts[state]))
            store.check()


def test_what_other_sequences_left_in_the_pages_is_never_read(zoo):
    with closing(open_backend(zoo("gpt2"), kv_cache_tokens=512)) as backend:
        with torch.inference_mode():
            for layer in backend._runner._attention.layers:
                layer.fill_(torch.nan)
        store, texts = backend.state, [words(3), words(41)]
        states = [store.create()[0] for _ in texts]
        assert all(store.reserve(state, 64) for state in states)
        pairs = list(zip(states, texts, strict=True))
        backend.forward([Span(state, 0, text[:-1], 0) for state, text in pairs])
        last = backend.forward([Span(state, len(text) - 1, text[-1:], 1) for state, text in pairs])
        assert np.isfinite(last.hidden).all()


def test_closing_frees_the_weights_and_the_pages(zoo):
    backend = open_backend(zoo("gpt2"))
    held = [weakref.ref(backend._model.network.lm_head), weakref.ref(backend._runner._attention)]
    backend.close()
    assert [each() for each in held] == [None, None]


def test_lookup_speculation_saves_passes_and_changes_no_token(zoo):
    asked = {"max_tokens": 60, "logprobs": 0, "allowed_token_ids": [5, 6], **GREEDY}
    with load(zoo("granite")) as guessing, load(zoo("granite"), speculate="off") as plain:
        ours, theirs = (llm.generate([5, 6] * 9, **asked) for llm in (guessing, plain))
    assert ours.choices[0].token_ids == theirs.choices[0].token_ids
    scores = [[each.logprob for each in result.choices[0].logprobs] for result in (ours, theirs)]
    np.testing.assert_allclose(*scores, atol=2e-4)
    assert ours.usage.accepted_tokens > theirs.usage.accepted_tokens == 0


@pytest.mark.parametrize("memory", ["ample", "tight"])
def test_16_bit_weights_keep_their_size_and_are_summed_in_float32(
    tmp_path, tiny_model, zoo, memory, monkeypatch
):
    folder = write_model(tmp_path, "gpt2", tiny_model, torch.bfloat16)
    if memory == "tight":  # Too little to widen the whole model at once.
        size = (folder / "model.safetensors").stat().st_size
        usual = loading.load_network
        monkeypatch.setattr(loading, "load_network", lambda *args: usual(*args[:-1], 2 * size))
    with load(folder) as narrow, load(zoo("gpt2")) as wide:
        result = narrow.generate(words(9), max_tokens=5, logprobs=0, **GREEDY)
        assert narrow._model.info.weight_bytes < 0.7 * wide._model.info.weight_bytes
    assert_greedy_and_scored(reference(folder), result)


def test_torch_s_own_linear_layers_give_the_same_answers(zoo, monkeypatch):
    """As on a GPU."""
    monkeypatch.setenv("SKIPSTONE_ISA", "portable")
    with load(zoo("gemma2")) as llm:
        result = llm.generate(words(30), max_tokens=5, logprobs=0, **GREEDY)
    assert_greedy_and_scored(reference(zoo("gemma2")), result)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_replaced_linear_layer_keeps_every_bit_of_its_weights(dtype):
    torch.manual_seed(0)
    weight, bias, x = (
        torch.randn(37, 70).to(dtype).float(),
        torch.randn(37),
        torch.randn(2, 70, 3).mT,
    )
    layer = CoreLinear(open_runtime(1), weight, bias)
    assert torch.equal(layer.weight, weight)
    torch.testing.assert_close(layer(x), x @ weight.T + bias, atol=1e-4, rtol=0)
    assert layer(x[:0]).shape == (0, 3, 37)  # An expert that no token chose.
