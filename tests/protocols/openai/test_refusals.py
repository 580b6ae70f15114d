import json
import logging
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from skipstone.protocols.openai.chat import ChatBody
from skipstone.protocols.openai.completions import CompletionBody
from tests.server.fakes import fake_model, says
from tests.server.harness import CHAT, COMPLETIONS, error_of, serving, user, wait_until

VALID = {COMPLETIONS: {"prompt": "Hi"}, CHAT: {"messages": user("Hi")}}
BOTH = pytest.mark.parametrize("path", VALID)


@pytest.mark.parametrize("bad_id", [49152, -1])
def test_an_id_outside_the_vocabulary_names_its_field(smol, stream, bad_id):
    for name, value in {
        "prompt": [5, bad_id],
        "logit_bias": {str(bad_id): 1},
        "allowed_token_ids": [bad_id],
    }.items():
        with pytest.raises(openai.BadRequestError, match=f"{name}.*{bad_id}") as caught:
            smol.create(**{"prompt": "Hi", name: value}, stream=stream)
        assert caught.value.param == name


def test_a_refusal_leaves_running_requests_alone_and_starts_none_of_its_batch(serve_fake):
    server = serve_fake(script=says("fine"))
    server.backend.hold()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(server.ask, "Hi", stream=True)
        wait_until(lambda: server.model.stats().running)
        try:
            assert server.refusal(COMPLETIONS, {"prompt": [[5], [257]]})["param"] == "prompt"
            assert server.model.stats().waiting == 0
        finally:
            server.backend.release()
        assert running.result().text == "fine"


@pytest.mark.parametrize("empty", ["", [""], [], [[]], ["Hi", ""], "\x04", None])
def test_an_empty_prompt_is_refused_and_the_next_works(smol, stream, empty):
    assert smol.refusal(COMPLETIONS, {"prompt": empty, "stream": stream})["param"] == "prompt"
    assert smol.ask("Hi", max_tokens=1).usage.completion_tokens == 1


def test_an_empty_conversation_is_refused(smol, stream):
    assert smol.refusal(CHAT, {"messages": [], "stream": stream})["param"] == "messages"


def test_an_overlong_prompt_is_refused_with_both_counts(smol, stream):
    error = smol.refusal(COMPLETIONS, {"prompt": [5] * 8193, "stream": stream})
    assert (error["param"], error["code"]) == ("prompt", "context_length_exceeded")
    assert "8193" in error["message"]
    assert "8192" in error["message"]
    error = smol.refusal(CHAT, {"messages": user(" apple" * 8193), "stream": stream})
    assert (error["param"], error["code"]) == ("messages", "context_length_exceeded")


def test_a_prompt_one_short_of_the_context_gets_its_token(serve_fake, stream):
    answer = serve_fake(max_model_len=8192).ask([5] * 8191, max_tokens=1, stream=stream)
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (8191, 1)


@pytest.mark.slow
def test_a_real_model_fills_its_context(smol):
    assert smol.ask([5] * 8191, max_tokens=1).usage.total_tokens == 8192


@BOTH
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", "hot"),
        ("temperature", "NaN"),
        ("temperature", -1),
        ("top_p", 1.5),
        ("n", 0),
        ("max_tokens", -3),
        ("max_tokens", 1.5),
        ("stop", [1]),
        ("stop", {}),
        ("logit_bias", {"apple": 1}),
        ("prompt_logprobs", -2),
        ("stream_options", {"include_usage": []}),
        ("model", 3),
    ],
)
def test_a_bad_value_names_its_field(smol, path, name, value):
    error = smol.refusal(path, {**VALID[path], name: value})
    assert (error["param"], error["type"]) == (name, "invalid_request_error")
    assert f"`{name}" in error["message"]


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (COMPLETIONS, {"prompt": [1, "a"]}, "prompt"),
        (COMPLETIONS, {"prompt": [True]}, "prompt"),
        (COMPLETIONS, {"prompt": 7}, "prompt"),
        (COMPLETIONS, {"logprobs": 99, "echo": True}, "logprobs"),
        (COMPLETIONS, {"prompt_embeds": "AA=="}, "prompt_embeds"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"top_logprobs": 99, "logprobs": True}, "top_logprobs"),
        (CHAT, {"max_completion_tokens": -3}, "max_completion_tokens"),
        (CHAT, {"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        (CHAT, {"tools": [{"type": "function"}]}, "tools[0]"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"logits_processors": ["a"]}, "logits_processors"),
        (COMPLETIONS, {"best_of": 2, "n": 3}, "best_of"),
        (COMPLETIONS, {"best_of": 999, "use_beam_search": True}, "best_of"),
        (COMPLETIONS, {"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        (COMPLETIONS, {"kv_transfer_params": {"do_remote_decode": True}}, "kv_transfer_params"),
        (COMPLETIONS, {"prompt": ["a"] * 5000}, "prompt"),
        (COMPLETIONS, {"n": 129}, "n"),
        (COMPLETIONS, {"stop": ["a"] * 65}, "stop"),
    ],
)
def test_what_a_route_cannot_honour_is_refused_by_name(smol, path, fields, param):
    error = smol.refusal(path, VALID[path] | fields)
    assert error["param"] == param
    assert f"`{param}`" in error["message"]


def test_fields_that_ask_for_nothing_are_accepted(smol):
    idle = {"tools": [], "tool_choice": "none", "response_format": {"type": "text"}, "best_of": 1}
    nulls = dict.fromkeys([*ChatBody.__struct_fields__, *ChatBody.UNSUPPORTED])
    for extra in (idle, nulls):
        response = smol.http.post(CHAT, json={**extra, **VALID[CHAT], "max_tokens": 1})
        assert response.json()["usage"]["completion_tokens"] == 1


def test_an_unknown_field_is_skipped_and_logged_once_as_text(smol, caplog):
    with caplog.at_level(logging.WARNING):
        for _ in range(2):
            smol.ask("Hi", max_tokens=1, user="u", **{"odd\n\x1b[2J": "private"})
    assert caplog.messages == ["Ignoring the unknown request field 'odd\\n\\x1b[2J'."]


@BOTH
@pytest.mark.parametrize(
    "raw",
    [
        b"",
        b'{"prompt": "Hi"',
        b'["Hi"]',
        b'{"prompt": "\xff"}',
        b'{"prompt": "Hi", "temperature": NaN}',
        b'{"prompt": "Hi", "top_p": -Infinity}',
        pytest.param(b'{"prompt": ' + b"[" * 100_000, id="deep"),
        pytest.param(b'{"seed": ' + b"9" * 10_000 + b"}", id="long number"),
    ],
)
def test_a_body_that_is_not_a_strict_json_object_is_refused(smol, path, raw):
    assert "JSON" in error_of(smol.http.post(path, content=raw), 400)["message"]


@pytest.mark.parametrize(
    ("sent", "read"),
    [
        (r"a\ud83e", "a\ufffd"),
        (r"\uDD8A\ud83e\ud83e\udd8a\udd8a", "\ufffd\ufffd🦊\ufffd"),
        (r"\\ud83e\udd8a", "\\ud83e\ufffd"),
        (r"\\ud83e \ud83e\udd8a", "\\ud83e 🦊"),
    ],
)
def test_half_of_a_surrogate_pair_is_replaced_with_a_warning(serve_fake, sent, read):
    body = f'{{"prompt": "{sent}", "echo": true, "max_tokens": 0}}'
    reply = serve_fake().http.post(COMPLETIONS, content=body).json()
    assert reply["choices"][0]["text"] == read
    assert ("warnings" in reply) == ("\ufffd" in read)


def test_a_number_too_large_for_a_float_is_refused(smol):
    response = smol.http.post(COMPLETIONS, content='{"prompt": "Hi", "temperature": 1e999}')
    assert "out of range" in error_of(response, 400)["message"]


def test_a_byte_order_mark_and_a_missing_content_type_are_fine(smol):
    raw = json.dumps({"prompt": "Hi", "max_tokens": 1}).encode("utf-8-sig")
    assert smol.http.post(COMPLETIONS, content=raw).status_code == 200


@BOTH
def test_another_models_name_is_not_found(smol, path):
    error = smol.refusal(path, {**VALID[path], "model": "gpt-4"}, status=404)
    assert (error["param"], error["code"]) == ("model", "model_not_found")
    assert smol.model.name in error["message"]


def test_a_wrong_path_or_method_gets_an_error_object(smol):
    assert CHAT in error_of(smol.http.post("/chat/completions"), 404)["message"]
    response = smol.http.get(CHAT)
    assert "POST" in error_of(response, 405)["message"]
    assert response.headers["allow"] == "POST"


def test_a_model_without_a_template_serves_only_completions(serve_fake):
    server = serve_fake(template=None, script=says("ok"))
    assert "no chat template" in server.refusal(CHAT, VALID[CHAT])["message"]
    assert server.ask("Hi").text == "ok"


def test_no_value_in_any_field_is_a_server_error():
    scalars = st.none() | st.booleans() | st.integers(-2, 5) | st.integers() | st.text(max_size=3)
    keys = st.sampled_from(["role", "content", "type", "text", "5", "include_usage", ""])
    values = st.recursive(
        scalars | st.floats(allow_nan=False, allow_infinity=False),
        lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner, max_size=2),
        max_leaves=4,
    )
    names = st.sampled_from(
        sorted({*ChatBody.__struct_fields__, *CompletionBody.__struct_fields__})
    )

    with serving(fake_model(max_model_len=32, script=says("ok"))[0]) as server:

        @settings(max_examples=300, derandomize=True, deadline=None, database=None)
        @given(st.sampled_from(list(VALID)), st.dictionaries(names, values, max_size=2))
        def check(path, fields):
            response = server.http.post(path, json=VALID[path] | fields)
            assert response.status_code in (200, 400, 404), response.text
            assert "server_error" not in response.text

        check()
