"""Other servers' spellings of request fields, and fields that nobody knows."""

import json

import pytest

from tests.server.fakes import says
from tests.server.harness import CHAT, COMPLETIONS, submitted_to, user

ROUTES = {
    COMPLETIONS: {"prompt": "Hi"},
    CHAT: {"messages": user("Hi")},
    "/v1/responses": {"input": "Hi"},
}
THINKER = "{{ messages[0].content }}{% if enable_thinking is not false %}<think>{% endif %}"


def text_of(reply):
    if "output" in reply:
        return reply["output"][0]["content"][0]["text"]
    (choice,) = reply["choices"]
    return choice["message"]["content"] if "message" in choice else choice["text"]


def post(server, path, **fields):
    response = server.http.post(path, json=ROUTES[path] | fields)
    assert response.status_code == 200, response.text
    return response.json()


@pytest.mark.parametrize("path", ROUTES)
@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"n_predict": 3}, "one"),
        ({"max_new_tokens": 3}, "one"),
        ({"n_predict": -1}, "one two three four five six"),
        ({"max_completion_tokens": -1}, "one two three four five six"),
        ({"max_output_tokens": -1}, "one two three four five six"),
        ({"stop_sequences": [" two"]}, "one"),
        ({"grammar": 'root ::= "yes"'}, "yes"),
        ({"regex": "no"}, "no"),
        ({"json_schema": {"const": 7}}, "7"),
        ({"n_predict": 3, "cache_prompt": True, "typical_p": 1, "grammar": ""}, "one"),
    ],
)
def test_another_servers_spelling_is_honoured(serve_fake, path, fields, text):
    reply = post(serve_fake(script=says("one two three four five six")), path, **fields)
    assert (text_of(reply), reply.get("warnings")) == (text, None)


def test_llama_cpps_sampling_fields_reach_the_engine(serve_fake):
    server = serve_fake()
    requests = submitted_to(server.model)
    post(server, CHAT, n_predict=1, repeat_penalty=1.25, logit_bias=[[65, False], [66, 2.5]])
    (request,) = requests
    assert request.params.repetition_penalty == 1.25
    assert request.params.logit_bias == {65: -100, 66: 2.5}


@pytest.mark.parametrize("path", ROUTES)
@pytest.mark.parametrize("fields", [{"mirostat": 2}, {"typical_p": 0.5}, {"temprature": 0}])
def test_a_skipped_field_that_could_change_the_reply_is_named(serve_fake, path, fields):
    (warning,) = post(serve_fake(), path, n_predict=1, **fields)["warnings"]
    assert all(f"`{name}`" in warning for name in fields)


def test_the_fields_own_name_wins_and_the_loser_is_named(serve_fake):
    server = serve_fake(script=says("one two"))
    reply = post(server, CHAT, max_tokens=3, n_predict=5)
    assert (text_of(reply), reply["warnings"]) == ("one", ["This server ignored `n_predict`."])
    reply = post(server, CHAT, guided_choice=["a"], grammar='root ::= "b"')
    assert (text_of(reply), reply["warnings"]) == ("a", ["This server ignored `grammar`."])


@pytest.mark.parametrize(
    "fields", [{"n_predict": "many"}, {"repeat_penalty": -1}, {"grammar": "root ::= ("}]
)
def test_an_error_names_the_field_as_the_client_spelled_it(serve_fake, fields):
    assert [serve_fake().refusal(CHAT, ROUTES[CHAT] | fields)["param"]] == list(fields)


@pytest.mark.parametrize(
    "fields",
    [{"think": False}, {"reasoning": {"enabled": False}}, {"thinking": {"type": "disabled"}}],
    ids=json.dumps,
)
def test_thinking_is_turned_off_in_each_spelling(serve_fake, fields):
    server = serve_fake(template=THINKER)

    def prompt(**fields):
        ids = post(server, CHAT, max_tokens=1, return_token_ids=True, **fields)["prompt_token_ids"]
        return server.model.tokenizer.decode(ids)

    assert (prompt(), prompt(**fields)) == ("Hi<think>", "Hi")
