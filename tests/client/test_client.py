import asyncio
import socket

import httpx
import pytest

from skipstone import ConfigError, RequestError
from skipstone.client import APIError, InvalidResponseError, OpenAIClient, with_retries
from tests.client.scripted import HELLO, delta, events, silence, trickle
from tests.server.fakes import says
from tests.server.harness import user

CHAT = {"messages": user("Hi")}


@pytest.mark.parametrize("payload", [CHAT, {"prompt": "Hi|"}], ids=["chat", "completion"])
def test_skipstone_gives_every_figure_streamed_or_not(serve_fake, connect, payload, stream):
    with connect(str(serve_fake(script=says("Hé!")).http.base_url)) as client:
        assert client.models() == ["fake"]
        got = client.complete(payload, stream)
    assert (got.content, got.finish_reason, got.model) == ("Hé!", "stop", "fake")
    assert (got.usage["prompt_tokens"], got.usage["completion_tokens"]) == (3, 5)
    assert None not in vars(got).values()
    assert len(got.chunk_times_s) == (3 if stream else 0)


@pytest.mark.parametrize(("suffix", "root"), [("", "/v1"), ("/v1/", "/v1"), ("/a/b", "/a/b")])
def test_the_request_goes_to_the_base_url_with_the_key(scripted, connect, suffix, root):
    with connect(scripted.url + suffix, "secret\n") as client:
        client.complete(CHAT, stream=True)
        client.complete({"prompt": [1, 2], "stream": True, "stream_options": {}}, stream=False)
    (chat_path, headers, chat), (path, _, completion) = scripted.seen
    assert (chat_path, path) == (f"{root}/chat/completions", f"{root}/completions")
    assert headers["Authorization"] == "Bearer secret"
    assert chat == CHAT | {"stream": True, "stream_options": {"include_usage": True}}
    assert completion == {"prompt": [1, 2], "stream": False}


@pytest.mark.parametrize(
    "failure",
    [
        (500, b"oops"),
        (408, b""),
        (429, {"detail": "busy"}, {"Retry-After": "Fri, 31 Dec 1999 23:59:59 GMT"}),
        events(delta(content="lost"), {"error": "died"}),
        events(delta(content="lost"), done=False),
        (200, HELLO, {"Content-Length": "9999"}),
        lambda handler: None,
    ],
)
def test_a_passing_failure_is_retried_and_leaves_no_trace(scripted, connect, waits, failure):
    scripted.answers = [failure, failure, HELLO]
    with connect(scripted.url) as client:
        assert client.complete(CHAT, stream=True).content == "Hello"
    assert waits == [2, 4]


def test_the_last_error_is_raised_after_three_retries(scripted, connect, waits):
    scripted.answers = [(429, b"", {"Retry-After": "7"}), (500, b""), (502, b""), (503, b"last")]
    with connect(scripted.url) as client, pytest.raises(APIError, match="503: last") as raised:
        client.complete(CHAT)
    assert (raised.value.status_code, waits) == (503, [7, 4, 8])


@pytest.mark.parametrize(
    ("answer", "error", "message"),
    [
        ((400, {"error": {"message": "Too long."}}), APIError, "400: Too long.$"),
        ((401, b"\xff"), APIError, "401"),
        (events({"error": {"message": "No.", "type": "invalid_request_error"}}), APIError, "No."),
        ((307, b"", {"Location": "/elsewhere"}), InvalidResponseError, "Redirects"),
        (b"<html>", InvalidResponseError, "<html>"),
    ],
)
def test_a_lasting_failure_is_not_retried(scripted, connect, waits, answer, error, message):
    scripted.answers = [answer]
    with connect(scripted.url) as client, pytest.raises(error, match=message):
        client.complete(CHAT)
    assert (len(scripted.seen), waits) == (1, [])


@pytest.mark.parametrize("answer", [silence, trickle])
def test_the_timeout_bounds_each_whole_attempt(scripted, connect, waits, answer):
    scripted.answers = [answer]
    with (
        connect(scripted.url, timeout_s=0.1) as client,
        pytest.raises(TimeoutError, match=r"0\.1 s"),
    ):
        client.complete(CHAT, stream=True, max_retries=1)
    assert waits == [2]


def test_a_server_that_is_down_is_named(connect, waits):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        with connect(url) as client, pytest.raises(APIError, match=url) as raised:
            client.complete(CHAT)
    assert (raised.value.status_code, waits) == (None, [2, 4, 8])


@pytest.mark.parametrize(
    "options",
    [
        {"base_url": "127.0.0.1:8000"},
        {"base_url": "http://127.0.0.1:port"},
        {"base_url": "http://me:secret@127.0.0.1"},
        {"api_key": "secret\r\nX-Other: 1"},
        {"timeout_s": 0},
        {"timeout_s": float("nan")},
    ],
)
def test_a_bad_option_is_refused_without_quoting_secrets(options):
    with pytest.raises(ConfigError) as raised:
        OpenAIClient(**{"base_url": "http://127.0.0.1", **options})
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    "payload", [{}, "Hi", CHAT | {"n": 2}, {"prompt": ["a", "b"]}, CHAT | {"top_p": float("nan")}]
)
def test_a_payload_without_one_result_is_not_sent(scripted, payload):
    with OpenAIClient(scripted.url) as client, pytest.raises(RequestError):
        client.complete(payload)
    assert scripted.seen == []


def refusal(status):
    return httpx.HTTPStatusError("", request=None, response=httpx.Response(status))


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("error", "options", "expected"),
    [
        (OSError(), {}, [2, 4, 8]),
        (OSError(), {"max_retries": 0}, []),
        (OSError(), {"max_retries": 7}, [2, 4, 8, 16, 32, 60, 60]),
        (InvalidResponseError(), {}, []),
        (refusal(404), {}, []),
        (refusal(429), {"max_retries": 1}, [2]),
    ],
)
def test_any_function_gets_the_same_policy(waits, is_async, error, options, expected):
    calls = []

    def fail(a, *, b):
        calls.append((a, b))
        raise error

    async def afail(a, *, b):
        fail(a, b=b)

    def call():
        outcome = with_retries(afail if is_async else fail)(1, b=2, **options)
        return asyncio.run(outcome) if is_async else outcome

    with pytest.raises(type(error)):
        call()
    assert (waits, calls) == (expected, [(1, 2)] * (len(expected) + 1))
