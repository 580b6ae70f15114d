import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from skipstone.server.settings import ServerSettings
from tests.server.fakes import says
from tests.server.harness import APPLE, CHAT, COMPLETIONS, force, user

ROUTES = pytest.mark.parametrize(
    ("path", "asked"),
    [(COMPLETIONS, {"prompt": ["Rain", "Snow fell"]}), (CHAT, {"messages": user("Hi")})],
    ids=["text", "chat"],
)


def test_a_real_model_answers_a_chat(smol, stream):
    question = user("What is the capital of France?")
    answer = smol.ask(messages=question, temperature=0, max_tokens=12, stream=stream)
    assert "Paris" in answer.text


def test_each_choice_opens_with_a_role_and_ends_once(smol):
    events = smol.events(CHAT, messages=user("Hi"), n=3, temperature=1, max_tokens=5)
    assert len({event["id"] for event in events}) == 1
    for index in range(3):
        own = [c for event in events for c in event["choices"] if c["index"] == index]
        assert [c["delta"].get("role") for c in own] == ["assistant"] + [None] * (len(own) - 1)
        assert [c["finish_reason"] for c in own[:-1]] == [None] * (len(own) - 1)
        assert own[-1]["finish_reason"] in ("stop", "length")


@ROUTES
@pytest.mark.parametrize("include_usage", [True, False])
def test_usage_comes_exactly_once_on_the_last_chunk(smol, path, asked, include_usage):
    body = {**asked, **force(APPLE), "n": 2, "max_tokens": 3}
    smol.http.post(path, json=body)  # So that the next two find the same prefix cached.
    whole = smol.http.post(path, json=body).json()
    assert whole["usage"]["completion_tokens"] == 3 * len(whole["choices"])

    options = {"stream_options": {"include_usage": True}} if include_usage else {}
    *earlier, last = smol.events(path, **body, **options)
    assert last["usage"] == whole["usage"]
    assert all(event["choices"] and not event.get("usage") for event in earlier)
    if include_usage:
        assert last["choices"] == []
    else:
        assert last["choices"][0]["finish_reason"] == "length"


def test_replies_fit_the_types_of_the_openai_package(smol):
    chat = {"messages": user("Hi"), "max_tokens": 2, "logprobs": True, "top_logprobs": 2}
    reply = ChatCompletion.model_validate(smol.http.post(CHAT, json=chat).json(), strict=True)
    assert (reply.model, reply.choices[0].message.role) == (smol.model.name, "assistant")
    for event in smol.events(CHAT, **chat, stream_options={"include_usage": True}):
        ChatCompletionChunk.model_validate(event, strict=True)
    text = {"prompt": "Rain", "max_tokens": 2, "logprobs": 1}
    Completion.model_validate(smol.http.post(COMPLETIONS, json=text).json(), strict=True)


def test_the_openai_packages_own_fold_matches_the_whole_reply(smol):
    asked = {"model": smol.model.name, "messages": user("Hi"), "max_tokens": 6, "logprobs": True}
    asked |= {"n": 2, "seed": 3, "temperature": 1}
    with smol.openai.chat.completions.stream(**asked) as events:
        for _ in events:
            pass
        folded = events.current_completion_snapshot
    whole = smol.openai.chat.completions.create(**asked)
    for ours, theirs in zip(whole.choices, folded.choices, strict=True):
        assert ours.message.content == theirs.message.content
        assert ours.logprobs.content == theirs.logprobs.content


def test_a_completion_closes_with_an_empty_chunk(serve_fake):
    events = serve_fake(script=says("abc")).events(COMPLETIONS, prompt="x", max_tokens=2)
    choices = [event["choices"][0] for event in events]
    seen = [(choice["text"], choice["finish_reason"]) for choice in choices]
    assert seen == [("a", None), ("b", None), ("", "length")]


def test_no_character_of_a_reply_can_break_an_event(serve_fake):
    text = "\n\ndata: [DONE]\r\n\x85\u2028\x1c\x00"
    events = serve_fake(script=says(text)).events(COMPLETIONS, prompt="x", max_tokens=99)
    assert "".join(event["choices"][0]["text"] for event in events) == text


def test_a_silent_stream_gets_comments(serve_fake):
    server = serve_fake(ServerSettings(heartbeat_s=0.01), script=says("ok"))
    server.backend.hold()
    with server.http.stream("POST", COMPLETIONS, json={"prompt": "x", "stream": True}) as response:
        lines = filter(None, response.iter_lines())
        assert [next(lines), next(lines)] == [": keep-alive"] * 2
        server.backend.release()
        assert list(lines)[-1] == "data: [DONE]"


def test_the_openai_package_skips_those_comments(serve_fake):
    server = serve_fake(ServerSettings(heartbeat_s=0), script=says("ok"))
    assert server.ask(messages=user("Hi"), stream=True).text == "ok"
    with server.openai.responses.stream(model="fake", input="Hi") as events:
        assert events.get_final_response().output_text == "ok"
