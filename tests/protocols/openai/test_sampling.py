from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, replace

import pytest

from skipstone.types import SamplingParams
from tests.server.harness import APPLE, force, submitted_to, user

STORY = {"prompt": "Once upon a time", "max_tokens": 8}
SPELT_OTHERWISE = {"beam_width", "constraint", "steps"}


@pytest.mark.parametrize("extreme", [{"temperature": 1e-30}, {"temperature": 1, "top_p": 1e-9}])
def test_a_vanishing_temperature_or_top_p_is_greedy(smol, stream, extreme):
    assert smol.ask(**STORY, **extreme, stream=stream).text == smol.ask(**STORY, temperature=0).text


def test_a_top_k_above_the_vocabulary_is_no_limit(smol, stream):
    hot = {**STORY, "temperature": 2, "seed": 11}
    unlimited = smol.ask(**hot, top_k=-1).text
    assert smol.ask(**hot, top_k=100_000, stream=stream).text == unlimited
    assert smol.ask(**hot, top_k=2).text != unlimited


def test_overlapping_requests_each_get_only_their_own_token(smol):
    lengths = [2, 40, 5, 33, 9, 26, 12, 19, 16, 3, 37, 23]

    def ask(at):
        options = {"max_tokens": lengths[at], "return_token_ids": True, "stream": at % 2 == 0}
        return smol.ask("Say it:", **force(APPLE + at), **options)

    with ThreadPoolExecutor(8) as pool:  # Fewer than the requests, so that some join late.
        for at, answer in enumerate(pool.map(ask, range(len(lengths)))):
            assert answer.token_ids == [APPLE + at] * lengths[at]
            assert answer.text == smol.model.tokenizer.decode(answer.token_ids)


def test_max_tokens_defaults_to_16_on_completions_only(smol, stream):
    assert smol.ask("A", **force(APPLE), max_tokens=None, stream=stream).text == " apple" * 16


def test_a_chat_runs_to_the_end_of_the_context_and_so_does_a_huge_limit(serve_fake, stream):
    server = serve_fake(max_model_len=64, script=lambda history: 97)
    for limit in (None, 2_000_000_000, 10**30):
        answer = server.ask(messages=user("Hi"), max_tokens=limit, stream=stream)
        assert (answer.usage.total_tokens, answer.finish_reason) == (64, "length")


def test_max_completion_tokens_wins_over_max_tokens(smol, stream):
    limits = {"max_completion_tokens": 3, "max_tokens": 9}
    answer = smol.ask(messages=user("Hi"), **force(APPLE), **limits, stream=stream)
    assert answer.text == " apple" * 3


@pytest.mark.parametrize("route", ["completions", "chat"])
def test_every_sampling_field_reaches_the_engine(serve_fake, route):
    sent = {
        "max_tokens": 3,
        "min_tokens": 1,
        "n": 2,
        "temperature": 0.5,
        "top_k": 7,
        "top_p": 0.9,
        "min_p": 0.01,
        "seed": 0,
        "presence_penalty": 0.25,
        "frequency_penalty": -0.5,
        "repetition_penalty": 1.5,
        "logit_bias": {97: 2.0},
        "allowed_token_ids": [97, 98],
        "stop": ["z"],
        "stop_token_ids": [5],
        "ignore_eos": True,
        "include_stop_str_in_output": True,
        "skip_special_tokens": False,
        "logprobs": 2,
        "prompt_logprobs": 1,
        "bad_words": ["no"],
        "best_of": 3,
        "length_penalty": 0.5,
        "early_stopping": "never",
        "fast_forward": False,
        "trace": 1,
    }
    assert {field.name for field in fields(SamplingParams)} - sent.keys() <= SPELT_OTHERWISE
    server = serve_fake()
    seen = submitted_to(server.model)

    chat = {"messages": user("Hi"), "logprobs": True, "top_logprobs": 2}
    own = chat if route == "chat" else {"prompt": "Hi"}
    server.ask_all(**(sent | own), priority=-3, cache_salt="s")
    (request,) = seen
    assert (
        request.params == server.model.check(replace(request, params=SamplingParams(**sent))).params
    )
    assert (request.priority, request.cache_salt) == (-3, "s")


def test_a_seed_of_minus_one_is_no_seed(serve_fake):
    server = serve_fake()
    seen = submitted_to(server.model)
    for seed in (-1, -1, -2, -2):
        server.ask("Hi", seed=seed)
    first, second, *given = (request.params.seed for request in seen)
    assert first != second
    assert given == [2**64 - 2] * 2


def test_a_request_is_checked_once(serve_fake, monkeypatch):
    server = serve_fake()
    checked, check = [], server.model.check
    monkeypatch.setattr(server.model, "check", lambda one: checked.append(one) or check(one))
    server.ask("Hi")
    assert len(checked) == 1
