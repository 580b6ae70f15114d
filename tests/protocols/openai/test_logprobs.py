from itertools import accumulate

import pytest

from skipstone.loaded import load_model
from tests.server.fakes import says
from tests.server.harness import APPLE, CHAT, COMPLETIONS, force, strict_json, user

RAIN = "Rain fell all night."


def test_a_prompt_can_be_scored_without_generating(smol, stream):
    answer = smol.ask(RAIN, echo=True, logprobs=1, max_tokens=0, stream=stream)
    assert (answer.text, answer.usage.completion_tokens) == (RAIN, 0)
    tokens = answer.joined("tokens")
    assert "".join(tokens) == RAIN
    first, *rest = answer.joined("token_logprobs")
    assert first is None
    assert len(rest) == answer.usage.prompt_tokens - 1
    assert all(logprob < 0 for logprob in rest)
    assert answer.joined("top_logprobs")[0] is None


def test_an_echo_is_followed_by_one_entry_even_for_the_end_token(smol, stream):
    answer = smol.ask(RAIN, **force(2), echo=True, logprobs=1, max_tokens=1, stream=stream)
    tokens = answer.joined("tokens")
    assert (answer.text, tokens[-1]) == (RAIN, "<|im_end|>")
    assert len(tokens) == len(answer.joined("token_logprobs")) == answer.usage.prompt_tokens + 1
    assert answer.joined("text_offset") == [0, *accumulate(map(len, tokens[:-1]))]


def test_a_greedy_token_has_exactly_the_largest_of_its_alternatives(smol, stream):
    answer = smol.ask(RAIN, temperature=0, logprobs=3, max_tokens=4, stream=stream)
    tops = answer.joined("top_logprobs")
    assert [len(top) for top in tops] == [3] * 4
    assert answer.joined("token_logprobs") == [max(top.values()) for top in tops]


def test_scores_are_those_of_transformers(serve, tiny_model):
    import torch
    from transformers import AutoModelForCausalLM

    ids = [40, 41, 263, 50, 7, 99]
    reference = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32)
    with torch.no_grad():
        rows = reference(torch.tensor([ids])).logits[0].log_softmax(-1)

    server = serve(load_model(tiny_model, quantization="none"))
    body = {"prompt": ids, "echo": True, "logprobs": 1, "prompt_logprobs": 3, "max_tokens": 0}
    (choice,) = server.http.post(COMPLETIONS, json=body).json()["choices"]
    assert choice["prompt_logprobs"][0] is None
    for at, row in enumerate(rows[:-1], start=1):
        expected = pytest.approx(row[ids[at]].item(), abs=0.02)
        assert choice["logprobs"]["token_logprobs"][at] == expected
        assert len(choice["logprobs"]["top_logprobs"][at]) <= 2
        listed = choice["prompt_logprobs"][at]
        assert set(map(int, listed)) == {ids[at], *row.topk(3).indices.tolist()}
        assert listed[str(ids[at])]["logprob"] == expected
        assert listed[str(row.argmax().item())]["rank"] == 1


def test_a_chat_has_its_prompts_scores_at_the_top(serve_fake):
    body = {"messages": user("Hi"), "prompt_logprobs": 0, "max_tokens": 1}
    first, *rest = serve_fake().http.post(CHAT, json=body).json()["prompt_logprobs"]
    assert first is None
    assert [[entry["decoded_token"] for entry in by_id.values()] for by_id in rest] == [
        ["i"],
        ["|"],
    ]


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"allowed_token_ids": [APPLE]}])
def test_alternatives_stay_finite_when_only_one_token_can_be_drawn(smol, stream, narrow):
    body = {"messages": user("Hi"), "logprobs": True, "top_logprobs": 5, "max_tokens": 2, **narrow}
    if stream:
        replies = smol.events(CHAT, **body)
    else:
        replies = [strict_json(smol.http.post(CHAT, json=body).text)]
    scored = [reply["choices"][0]["logprobs"] for reply in replies]
    entries = [entry for logprobs in scored if logprobs for entry in logprobs["content"]]
    assert len(entries) == 2
    for entry in entries:
        values = [top["logprob"] for top in entry["top_logprobs"]]
        assert len(values) == 5
        assert all(-100 < value <= 0 for value in [entry["logprob"], *values])


def test_tokens_whose_text_is_held_back_still_get_their_entries(smol, stream):
    options = {"logprobs": True, "stop": [" apple pie"], "max_tokens": 4, "stream": stream}
    entries = smol.ask(messages=user("Hi"), **force(APPLE), **options).joined("content")
    assert [(entry.token, entry.top_logprobs) for entry in entries] == [(" apple", [])] * 4


def test_the_bytes_of_a_split_character_join_to_it(serve_fake, stream):
    server = serve_fake(script=says("a語b"))
    chat = server.ask(messages=user("Hi"), logprobs=True, max_tokens=5, stream=stream)
    assert b"".join(bytes(entry.bytes) for entry in chat.joined("content")).decode() == "a語b"
    text = server.ask("é", echo=True, logprobs=0, max_tokens=5, stream=stream)
    assert (text.text, text.joined("text_offset")) == ("éa語b", [0, 0, 1, 2, 2, 2, 3])
