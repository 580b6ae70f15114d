"""Whatever the prompts of one call share is checked and stored once."""

import tracemalloc
from contextlib import closing
from dataclasses import replace

import pytest

from skipstone.engine import params as engine_params
from skipstone.errors import RequestError
from skipstone.frontend.keywords import chat_requests, completion_requests
from skipstone.frontend.prepare import prepare, prepare_all
from skipstone.frontend.request import CompletionRequest, GenerationOptions
from skipstone.types import Constraint, SamplingParams
from tests.server.fakes import fake_model

VOCAB = 4096
EVERY_TOKEN = {
    "logit_bias": dict.fromkeys(range(VOCAB), 0.5),
    "allowed_token_ids": range(VOCAB),
    "stop_token_ids": range(1, 3 * VOCAB),
    "bad_words": [f"word {number}" for number in range(256)],
    "min_tokens": 1,
}


@pytest.fixture
def model():
    with closing(fake_model(vocab_size=VOCAB)[0]) as model:
        yield model


def requests_for(model, prompts, **fields):
    options = GenerationOptions(params=SamplingParams(**fields))
    return prepare(model, CompletionRequest(prompts=prompts, options=options)).requests


def test_more_prompts_take_no_more_checks_of_the_settings(model, monkeypatch):
    checked, check_number = [], engine_params.check_number
    monkeypatch.setattr(
        engine_params, "check_number", lambda *a: checked.append(check_number(*a)) or 1
    )
    requests_for(model, ["a"], **EVERY_TOKEN)
    once = len(checked)
    requests_for(model, ["a"] * 9, **EVERY_TOKEN)
    assert len(checked) == 2 * once > VOCAB


def test_a_queued_prompt_takes_the_same_memory_whatever_the_settings(model):
    def bytes_held(prompts, **fields):
        engine = model.new_engine(None)
        tracemalloc.start()
        try:
            for request in (requests := requests_for(model, ["a"] * prompts, **fields)):
                engine.add(request)
            assert len(requests) == engine.stats().waiting
            return tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()

    plain, large = (bytes_held(65, **each) - bytes_held(1, **each) for each in ({}, EVERY_TOKEN))
    assert large < plain + 64 * VOCAB  # A byte for each token id: one copy takes eight or more.


def test_each_prompt_is_checked_as_it_would_be_alone(model):
    prompts, fields = ["a" * 510, "b", [7, 8]], EVERY_TOKEN | {"min_tokens": 5, "seed": -3}
    together = requests_for(model, prompts, **fields)
    assert len({request.group for request in together} - {None}) == 1
    for prompt, request in zip(prompts, together, strict=True):
        (lone,) = requests_for(model, [prompt], **fields)
        assert replace(request, id=lone.id, group=None) == lone
    assert len({request.params.seed for request in requests_for(model, prompts)}) == 3


@pytest.mark.parametrize("prompt", ["", "a" * 512, [VOCAB]])
def test_a_later_prompt_is_refused_as_the_first_would_be(model, prompt):
    with pytest.raises(RequestError) as first:
        requests_for(model, [prompt])
    with pytest.raises(RequestError) as later:
        requests_for(model, ["a", prompt])
    assert (str(later.value), later.value.param) == (str(first.value), "prompt")


def test_a_constraint_is_compiled_once_for_each_way_to_heal_it(smol):
    prompts = ["x", "See http:", "Go to http:", "It is ", "Here is ", "x", [5, 6], [7]]
    constraint = Constraint(regex=r"(//)?[a-z]{3}")
    together = requests_for(smol.model, prompts, constraint=constraint)
    for prompt, request in zip(prompts, together, strict=True):
        (lone,) = requests_for(smol.model, [prompt], constraint=constraint)
        assert (request.prompt, request.grammar.healed) == (lone.prompt, lone.grammar.healed)
    assert {request.grammar.healed for request in together} == {b"", b":", b" "}
    assert len({id(request.grammar) for request in together[1:]}) == 3


def python_requests(model, make, inputs, **keywords):
    """The engine's requests for one call of an `LLM` method."""
    requests, _ = make(inputs, None, keywords, None)
    return [generation.requests[0] for generation in prepare_all(model, requests)]


@pytest.mark.parametrize(
    ("make", "inputs"),
    [
        (completion_requests, ["a", "b", [7, 8]]),
        (chat_requests, [[{"role": "user", "content": text}] for text in "abc"]),
    ],
)
def test_a_list_in_python_is_one_group(smol, make, inputs):
    fields = {"logit_bias": {5: 1.0}, "seed": 3}
    together = python_requests(smol.model, make, inputs, **fields)
    assert len({request.group for request in together}) == 1
    assert together[0].group
    assert len({id(request.params.logit_bias) for request in together}) == 1
    for given, request in zip(inputs, together, strict=True):
        (lone,) = python_requests(smol.model, make, [given], **fields)
        assert replace(request, id=lone.id, group=None) == lone


def test_conversations_with_their_own_constraints_share_no_group(smol):
    tool = {"type": "function", "function": {"name": "now", "parameters": {"type": "object"}}}
    chats = [[{"role": "user", "content": text}] for text in "ab"]
    first, second = python_requests(smol.model, chat_requests, chats, tools=[tool])
    assert first.params.constraint
    assert first.group != second.group
