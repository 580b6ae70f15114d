import pytest

from tests.engine.driver import Driver
from tests.fake_backend import END, FakeBackend


def reply(script, **options):
    driver = Driver(FakeBackend(script=script))
    (choice,) = driver.run([1], **options).choices
    return choice, driver.deltas["0"]


def test_the_end_token_is_counted_but_not_shown():
    choice, _ = reply([*b"hi", END], skip_special_tokens=False)
    assert (choice.text, choice.token_ids) == ("hi", (*b"hi", END))
    assert (choice.finish_reason, choice.stop_reason) == ("stop", None)


@pytest.mark.parametrize(("skip", "text"), [(True, "ab"), (False, "a<|end|>b")])
def test_ignore_eos_runs_past_the_end_token(skip, text):
    choice, _ = reply([97, END, 98], ignore_eos=True, max_tokens=3, skip_special_tokens=skip)
    assert (choice.text, choice.finish_reason) == (text, "length")


@pytest.mark.parametrize(
    ("options", "without", "included", "reason"),
    [({"stop": "cd"}, "ab", "abcd", "cd"), ({"stop_token_ids": [99, 10**9, -1]}, "ab", "abc", 99)],
)
def test_a_stop_is_named_and_left_out_unless_asked_for(options, without, included, reason):
    choice, _ = reply(b"abcdef", **options)
    assert (choice.text, choice.finish_reason, choice.stop_reason) == (without, "stop", reason)
    assert reply(b"abcdef", include_stop_str_in_output=True, **options)[0].text == included


def test_a_stop_on_the_last_token_allowed_is_a_stop():
    assert reply(b"abc", stop="bc", max_tokens=3)[0].finish_reason == "stop"


@pytest.mark.parametrize("max_tokens", [3, 9], ids=["length", "end token"])
def test_text_held_back_is_sent_at_the_end_and_its_logprobs_at_once(max_tokens):
    _, deltas = reply([*b"xab", END], stop="abc", max_tokens=max_tokens, logprobs=0)
    assert [delta.text for delta in deltas if delta.text] == ["x", "ab"]
    assert all(len(delta.logprobs) == 1 for delta in deltas)


def test_a_stop_string_before_the_minimum_neither_ends_nor_cuts():
    choice, _ = reply(None, logit_bias={10: 100}, stop="\n", min_tokens=6, max_tokens=20)
    assert (choice.text, len(choice.token_ids), choice.finish_reason) == ("\n" * 6, 7, "stop")


@pytest.mark.parametrize("ending", [END, 65])
def test_min_tokens_masks_the_tokens_that_would_end_the_reply(ending):
    choice, _ = reply(None, logit_bias={ending: 100}, stop_token_ids=[65], min_tokens=4)
    assert choice.token_ids.index(ending) == 4


def test_only_allowed_tokens_are_sampled_and_logprobs_ignore_the_mask():
    choice, _ = reply(
        None, allowed_token_ids=[31, 32, 255], temperature=9, seed=0, max_tokens=40, logprobs=5
    )
    assert set(choice.token_ids) == {31, 32, 255}
    assert all(-20 < logprob < -1 for entry in choice.logprobs for _, logprob in entry.top)


def test_characters_arrive_whole_unless_the_reply_ends_inside_one():
    _, deltas = reply("🦊語🦉".encode(), max_tokens=9)
    assert [delta.text for delta in deltas if delta.text] == ["🦊", "語", "\ufffd"]


def test_a_reply_ends_where_the_context_does():
    choice, _ = reply(None, max_tokens=2_000_000_000)
    assert (len(choice.token_ids), choice.finish_reason) == (511, "length")
