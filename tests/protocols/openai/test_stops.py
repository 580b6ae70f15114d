import pytest

from tests.server.fakes import says
from tests.server.harness import APPLE, force, user


@pytest.fixture(params=[{"prompt": "I ate an"}, {"messages": user("Hi")}], ids=["text", "chat"])
def either(request, stream):
    return {**request.param, "stream": stream}


def test_a_stop_string_across_two_tokens_is_never_sent(smol, either):
    answer = smol.ask(**either, **force(APPLE), stop=["le app"], max_tokens=8)
    assert (answer.text, answer.finish_reason, answer.stop_reason) == (" app", "stop", "le app")


def test_a_stop_string_can_be_kept(smol, either):
    answer = smol.ask(**either, **force(APPLE), stop="le app", include_stop_str_in_output=True)
    assert answer.text == " apple app"


def test_text_held_back_is_sent_at_the_length_limit(smol, either):
    answer = smol.ask(**either, **force(APPLE), stop=[" apple pie"], max_tokens=3)
    assert (answer.text, answer.finish_reason) == (" apple apple apple", "length")


def test_text_held_back_is_sent_at_the_end_token(serve_fake, either):
    answer = serve_fake(script=says("an apple")).ask(**either, stop=[" apple pie"])
    assert (answer.text, answer.finish_reason, answer.stop_reason) == ("an apple", "stop", None)


def test_a_stop_string_waits_for_min_tokens(smol, either):
    answer = smol.ask(**either, **force(198), stop=["\n"], min_tokens=6, max_tokens=20)
    assert answer.finish_reason == "stop"
    assert 6 <= answer.usage.completion_tokens < 20
    assert answer.text == "\n" * (answer.usage.completion_tokens - 1)


def test_a_stop_id_ends_the_reply_and_an_impossible_one_is_harmless(smol, either):
    answer = smol.ask(**either, **force(APPLE), stop_token_ids=[151329, -1, APPLE])
    assert (answer.text, answer.finish_reason, answer.stop_reason) == ("", "stop", APPLE)


def test_the_end_token_can_be_ignored_and_shown(smol, either):
    answer = smol.ask(
        **either, **force(2), ignore_eos=True, skip_special_tokens=False, max_tokens=2
    )
    assert (answer.text, answer.finish_reason) == ("<|im_end|><|im_end|>", "length")


def test_characters_of_several_tokens_arrive_whole(serve_fake, either):
    answer = serve_fake(script=says("🦊語🦉")).ask(**either)
    assert answer.usage.completion_tokens == 12
    pieces = [piece for piece in answer.pieces if piece]
    assert pieces == (["🦊", "語", "🦉"] if either["stream"] else ["🦊語🦉"])


def test_spaces_before_punctuation_are_kept(smol, either):
    assert smol.ask(**either, **force(3297), max_tokens=3).text == " , , ,"
