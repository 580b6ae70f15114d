"""A request that is cut off anywhere, and run again on another engine, reads as one run."""

import pickle
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from skipstone.cluster.replay import ReplayFilter
from skipstone.cluster.request import RoutedRequest
from skipstone.engine.events import Failure, ProbeRows
from skipstone.engine.host.stream import fold
from skipstone.loaded import load_model
from skipstone.types import Constraint, Delta, Request, SamplingParams, Usage

GRAMMAR = 'start: "le pie " word " and the" word\nword[capture]: /[a-z]{2,5}/'


@pytest.fixture(scope="module")
def engines(tiny_model):
    with (
        closing(load_model(tiny_model, threads=1)) as first,
        closing(
            load_model(tiny_model, threads=1, speculate="off", max_num_batched_tokens=8)
        ) as other,
    ):
        yield first, other


def through(choices, *runs):
    replay, sent = ReplayFilter(choices), []
    for run in runs:
        sent += replay.drop_repeats(run)
        replay.restart()
    return sent


@pytest.mark.parametrize(
    "fields",
    [
        {"logprobs": 2, "prompt_logprobs": 1, "stop": [" apple pie"]},
        {"n": 3, "stop_token_ids": list(range(40, 70))},
        {"constraint": Constraint(grammar=GRAMMAR), "n": 2, "logprobs": 0},
        {"beam_width": 3, "n": 2},
    ],
)
def test_a_second_run_goes_on_from_any_point(engines, fields):
    first, other = engines
    params = SamplingParams(max_tokens=20, **fields)
    prompt = first.tokenizer.encode("Hello the apple and the app")
    request = first.check(Request(id="", prompt=prompt, params=params, heal=True))
    assert bool(request.grammar and request.grammar.healed) == ("constraint" in fields)
    again = pickle.loads(pickle.dumps(RoutedRequest.from_request(request))).restore(other)
    again = replace(again, params=replace(again.params, fast_forward=False))
    one, two = list(first.submit(request, checked=True)), list(other.submit(again, checked=True))
    expected = fold(prompt, one)
    for cut in range(len(one)):
        sent = through(params.n, one[:cut], two[: cut // 2], two)
        found = fold(prompt, sent)
        assert found.choices == expected.choices
        assert found.prompt_logprobs == expected.prompt_logprobs
        assert sum(delta.finish_reason is not None for delta in sent) == params.n
        assert sum(bool(delta.prompt_logprobs) for delta in sent) == ("prompt_logprobs" in fields)


def delta(text, index=0, **fields):
    return Delta(index=index, text=text, token_ids=tuple(text.encode()), **fields)


def test_pieces_may_be_cut_elsewhere_and_choices_end_in_another_order():
    end, usage = {"finish_reason": "stop"}, Usage(completion_tokens=5)
    one = [delta("x", 1, **end), delta("ab")]
    two = [delta("a"), delta("bcd", **end), delta("x", 1, usage=usage, **end)]
    assert through(2, one, two) == [*one, delta("cd", usage=usage, **end)]


@pytest.mark.parametrize("other", [delta("ax"), delta("a", finish_reason="stop", usage=Usage())])
def test_a_run_that_differs_fails_instead_of_splicing_two_replies(other):
    first, failure = through(1, [delta("ab")], [other])
    assert (first, type(failure)) == (delta("ab"), Failure)


def test_each_row_of_hidden_states_comes_once():
    states = np.arange(12.0).reshape(6, 2)

    def run(*cuts):
        return [ProbeRows({3: part}) for part in np.split(states, cuts)]

    sent = through(1, run(3)[:1], run(2, 5))
    assert np.array_equal(np.concatenate([part.hidden[3] for part in sent]), states)
