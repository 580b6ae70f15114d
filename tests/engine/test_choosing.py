"""`best_of`, `bad_words` and beam search on the fake back end."""

import itertools

import pytest

from tests.engine.driver import Driver, alone, answer
from tests.fake_backend import END, FakeBackend

PROMPT = list(b"The harbour wall was built of granite, long ago.")
A, B, C, SPACE = b"abc "


def total(choice):
    return sum(entry.logprob for entry in choice.logprobs)


@pytest.mark.parametrize("penalty", [0, 1])
def test_best_of_keeps_the_best_of_the_samples_that_n_would_give(penalty):
    options = {"temperature": 1, "seed": 3, "max_tokens": 20, "stop_token_ids": range(30)}
    samples = Driver().run(PROMPT, n=8, logprobs=0, **options)
    ranked = sorted(samples.choices, key=lambda c: -total(c) / len(c.token_ids) ** penalty)
    best = Driver().run(PROMPT, n=3, best_of=8, length_penalty=penalty, **options)
    assert [c.token_ids for c in best.choices] == [c.token_ids for c in ranked[:3]]
    assert [(c.index, c.logprobs) for c in best.choices] == [(0, None), (1, None), (2, None)]
    assert best.usage.completion_tokens == samples.usage.completion_tokens


def test_a_bad_word_loses_its_last_token_with_or_without_a_space_before_it():
    options = {"allowed_token_ids": [A, B, C], "temperature": 1, "seed": 0, "max_tokens": 300}
    assert "abc" in Driver().run(PROMPT, **options).text
    text = Driver().run(PROMPT, bad_words=[" abc", "cc"], **options).text
    assert [word in text for word in ("abc", "cc", "ab", "bc")] == [False, False, True, True]


def test_a_bad_word_of_one_token_is_never_sampled_and_the_prompt_begins_none():
    liked = {"logit_bias": {A: 100, B: 50}, "max_tokens": 2}
    assert Driver().run(PROMPT, bad_words=["a"], min_tokens=1, **liked).text == "bb"
    assert Driver().run([C], bad_words=["ca"], **liked).text == "aa"


def test_drafts_do_not_slip_a_bad_word_through():
    options = {"logit_bias": {A: 100, B: 50}, "bad_words": ["aaa"], "max_tokens": 9}
    assert Driver(drafter=lambda _: [A] * 4).run(PROMPT, **options).text == "aabaabaab"


def test_one_beam_is_greedy():
    options = {"max_tokens": 12, "logprobs": 2, "prompt_logprobs": 1}
    assert alone(PROMPT, beam_width=1, **options) == alone(PROMPT, **options)


def test_beams_that_cover_every_reply_find_the_likeliest_ones():
    def likelihood(reply):
        scored = Driver().run([*PROMPT, *reply], max_tokens=0, prompt_logprobs=1)
        return sum(entry.logprob for entry in scored.prompt_logprobs[-3:])

    truth = {reply: likelihood(reply) for reply in itertools.product([A, B, C], repeat=3)}
    found = Driver().run(
        PROMPT, beam_width=9, n=5, allowed_token_ids=[A, B, C], max_tokens=3, logprobs=1
    )
    best = sorted(truth, key=truth.get, reverse=True)[:5]
    assert [choice.token_ids for choice in found.choices] == best
    assert [total(choice) for choice in found.choices] == pytest.approx([truth[r] for r in best])
    assert found.usage.completion_tokens == 15


def test_each_beam_has_its_own_text_and_stop_strings():
    letters = [*b"ab", *"é".encode()]
    found = Driver().run(
        PROMPT, beam_width=12, n=12, allowed_token_ids=letters, stop=["ab"], max_tokens=6
    )
    assert {choice.finish_reason for choice in found.choices} == {"stop", "length"}
    for choice in found.choices:
        text, stop, _ = bytes(choice.token_ids).decode(errors="replace").partition("ab")
        assert (choice.text, choice.stop_reason) == (text, stop or None)


def test_a_search_with_fewer_replies_than_asked_for_repeats_the_last():
    found = Driver().run(PROMPT, beam_width=3, n=2, allowed_token_ids=[END])
    assert [(c.index, c.token_ids) for c in found.choices] == [(0, (END,)), (1, (END,))]


def test_beams_share_the_prompt_and_take_one_row_each_a_step():
    driver = Driver(FakeBackend(prefix_cache=False))
    driver.run(PROMPT, beam_width=4, max_tokens=6)
    rows = [[len(span.tokens) for span in spans] for spans in driver.backend.passes]
    assert rows == [[len(PROMPT)]] + [[1] * 4] * 5


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_a_cache_that_holds_one_beam_gives_the_same_search(prefix_cache):
    options = {"beam_width": 5, "n": 5, "max_tokens": 16, "logprobs": 1}
    driver = Driver(FakeBackend(kv_tokens=64, page_size=8, prefix_cache=prefix_cache), max_rows=9)
    assert answer(driver.run(PROMPT, **options)) == alone(PROMPT, **options)
    assert driver.engine.stats().preemptions > 16
