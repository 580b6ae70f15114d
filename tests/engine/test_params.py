from dataclasses import fields

import numpy as np
import pytest

from skipstone.engine.defaults import GenerationDefaults
from skipstone.engine.params import check_request
from skipstone.errors import ModelError, RequestError
from skipstone.types import Constraint, Request, SamplingParams, Steps
from tests.engine.driver import BYTES

NAN, INF = float("nan"), float("inf")


def check(prompt=(1,), config=None, cache_salt=None, priority=0, **options):
    params = SamplingParams(**options)
    request = Request(id="", prompt=prompt, params=params, cache_salt=cache_salt, priority=priority)
    defaults = GenerationDefaults.from_config(config or {}, tokenizer_eos=2)
    return check_request(request, defaults, BYTES, vocab_size=100, max_model_len=50)


BAD = {
    "prompt": [
        [],
        [100],
        [-1],
        [1.0],
        [True],
        ["a"],
        [[1]],
        "text",
        b"ab",
        None,
        5,
        {1, 2},
        [10**5000],
    ],
    "max_tokens": [-1, 1.5, "3", True],
    "min_tokens": [-1, None],
    "n": [0, 129, 2.0],
    "temperature": [-0.1, NAN, INF, "1", True, 10**400],
    "top_k": [-2, 0.5],
    "top_p": [-0.1, 1.1, NAN],
    "min_p": [-0.1, 1.1, NAN],
    "seed": [1.5, "1"],
    "presence_penalty": [2.1, NAN, None],
    "frequency_penalty": [-2.1, INF],
    "repetition_penalty": [0, -1, NAN, 1e39],
    "logit_bias": [{100: 1}, {-1: 1}, {"1": 1}, {1: NAN}, {1: 101}, {1: "x"}, [1]],
    "allowed_token_ids": [[], [100], [-1], 3],
    "stop": ["", [""], [1], None, ["a"] * 65, "a" * 1025, b"a"],
    "stop_token_ids": [["a"], 5, "12", np.array(5)],
    "ignore_eos": ["no"],
    "include_stop_str_in_output": [None],
    "skip_special_tokens": [1],
    "logprobs": [-1, 21, True],
    "prompt_logprobs": [-1, 21],
    "bad_words": ["word", [""], [1], None, ["a"] * 257, ["a" * 129], ["\ud800"]],
    "best_of": [0, 129, 2.0],
    "beam_width": [0, 129, True],
    "length_penalty": [11, NAN, None],
    "early_stopping": [1, "always", None],
    "constraint": [{"type": "object"}, "a+"],
    "fast_forward": [None, 1],
    "steps": [print, Steps("print", every=1)],
    "trace": [-1, 21, True],
    "cache_salt": [5, "a" * 1025],
    "priority": [NAN, None],
}


@pytest.mark.parametrize(
    "name", [*(f.name for f in fields(SamplingParams)), "prompt", "cache_salt", "priority"]
)
def test_a_bad_value_gets_a_short_error_that_names_its_field(name):
    for value in BAD[name]:
        with pytest.raises(RequestError, match=name) as caught:
            check(**{name: value})
        assert caught.value.param == name
        assert len(str(caught.value)) < 200


def test_a_reply_needs_room_and_the_error_has_both_counts():
    assert check([1] * 49, max_tokens=10**12).params.max_tokens == 1
    assert check([1] * 50, max_tokens=0).params.max_tokens == 0
    for length, max_tokens in [(50, None), (50, 1), (51, 0)]:
        with pytest.raises(RequestError, match=f"is 50 tokens.* has {length} tokens"):
            check([1] * length, max_tokens=max_tokens)


def test_a_minimum_that_cannot_be_met_is_refused():
    with pytest.raises(RequestError, match="at most `max_tokens`"):
        check(min_tokens=5, max_tokens=4)
    with pytest.raises(RequestError, match="cannot reach"):
        check(min_tokens=1, allowed_token_ids=[2, 7], stop_token_ids=[7])
    assert check(min_tokens=1, allowed_token_ids=[2], ignore_eos=True).params.min_tokens == 1


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("best_of", {"n": 3, "best_of": 2}),
        ("beam_width", {"n": 3, "beam_width": 2}),
        ("best_of", {"best_of": 2, "beam_width": 2}),
        ("temperature", {"beam_width": 2, "temperature": 0.7}),
        ("bad_words", {"bad_words": ["A", "CB"], "allowed_token_ids": [*b"AB"]}),
        ("stop_token_ids", {"min_tokens": 1, "stop_token_ids": range(100)}),
    ],
)
def test_fields_that_contradict_each_other_are_refused(name, options):
    with pytest.raises(RequestError) as caught:
        check(**options)
    assert caught.value.param == name


def test_extreme_settings_become_their_plain_meaning():
    for options in ({"temperature": 1e-30}, {"top_p": 1e-9}, {"top_p": 0}):
        assert check(**options).params.temperature == 0
    assert [check(top_k=k).params.top_k for k in (-1, 0, 5, 100_000)] == [0, 0, 5, 0]


def test_any_integer_is_a_seed_and_a_request_without_one_gets_its_own():
    assert [check(seed=seed).params.seed for seed in (0, -1, 2**64 + 5)] == [0, 2**64 - 1, 5]
    assert check().params.seed != check().params.seed


def test_numpy_values_become_plain_ones_and_checking_twice_changes_nothing():
    request = check(np.array([3, 4]), temperature=np.float32(0.5), logit_bias={np.int64(1): 2})
    values = [*request.prompt, *request.params.logit_bias, request.params.temperature]
    assert [type(value) for value in values] == [int, int, int, float]
    assert check(request.prompt, **vars(request.params)) == request


def test_the_models_defaults_fill_only_what_the_request_leaves_open():
    config = {
        "temperature": 0.6,
        "top_k": 20,
        "top_p": 0.9,
        "min_p": 0.1,
        "repetition_penalty": 1.1,
    }
    assert config.items() <= vars(check(config=config).params).items()
    explicit = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
    assert explicit.items() <= vars(check(config=config, **explicit).params).items()


def test_do_sample_false_is_greedy_unless_a_temperature_is_given():
    config = {"do_sample": False, "temperature": 0.6}
    assert check(config=config).params.temperature == 0
    assert check(config=config, temperature=0.8).params.temperature == 0.8


@pytest.mark.parametrize(("eos", "ids"), [(None, {2}), (7, {2, 7}), ([7, 0], {0, 2, 7})])
def test_end_tokens_come_from_the_config_and_the_tokenizer(eos, ids):
    assert GenerationDefaults.from_config({"eos_token_id": eos}, 2).eos_token_ids == ids


@pytest.mark.parametrize("config", [{"top_p": 7}, {"temperature": "hot"}, {"eos_token_id": ["x"]}])
def test_bad_defaults_are_the_models_fault(config):
    with pytest.raises(ModelError, match=r"generation_config\.json"):
        GenerationDefaults.from_config(config)


def test_a_models_stop_strings_end_free_text_unless_the_request_has_its_own():
    config = {"stop_strings": ["USER:", "###"]}
    assert check(config=config).params.stop == ("USER:", "###")
    assert check(config={"stop_strings": "USER:"}).params.stop == ("USER:",)
    assert check(config=config, stop="x").params.stop == ("x",)
    assert check(config=config, ignore_eos=True).params.stop == ()
    assert check(config=config, constraint=Constraint(regex="###")).params.stop == ()


@pytest.mark.parametrize("bad", [5, "", None, pytest.param("x" * 100_000, id="long")])
def test_a_stop_string_that_cannot_be_used_does_not_stop_the_model(caplog, bad):
    assert check(config={"stop_strings": [bad, "###"]}).params.stop == ("###",)
    assert "Ignoring 1 of the model's stop_strings" in caplog.text


def test_a_stop_string_that_is_a_special_token_becomes_an_end_token():
    defaults = GenerationDefaults.from_config({"stop_strings": ["<|user|>", "USER:"]}, 2)
    defaults = defaults.with_stop_tokens({1: "<s>", 7: "<|user|>"})
    assert (defaults.stop, defaults.eos_token_ids) == (("USER:",), {2, 7})
