"""The `anthropic` package, as an app would use it."""

import anthropic

from tests.protocols.openai.test_tools import TIDE
from tests.server.harness import submitted_to, user

MESSAGES = "/v1/messages"
GET_TIDE = {
    "name": "get_tide",
    "description": TIDE["description"],
    "input_schema": TIDE["parameters"],
}
TOOLS = [{"name": "get_time", "input_schema": {"type": "object"}}, GET_TIDE]


def client_of(server, key="none"):
    return anthropic.Anthropic(
        base_url=str(server.http.base_url),
        api_key=key,
        max_retries=0,
        timeout=120,
        http_client=anthropic.DefaultHttpxClient(trust_env=False),
        _strict_response_validation=True,
    )


def create(server, stream, messages=None, *, max_tokens=400, **fields):
    """The whole message; for a stream, as the package's own accumulator adds it up."""
    request = {"model": server.model.name, "messages": messages or user("Hi")}
    request |= {"max_tokens": max_tokens, "extra_body": fields}
    with client_of(server) as client:
        if not stream:
            return client.messages.create(**request)
        with client.messages.stream(**request) as events:
            return events.get_final_message()


def prompt_of(server, messages=None, **fields):
    """The text that the model is given, and the reply's warnings."""
    submitted = submitted_to(server.model)
    body = {"messages": messages or user("Hi"), "max_tokens": 1, **fields}
    response = server.http.post(MESSAGES, json=body)
    assert response.status_code == 200, response.text
    return server.model.tokenizer.decode(submitted[0].prompt), response.json().get("warnings", [])


def text(words, **fields):
    return {"type": "text", "text": words, **fields}


def tool_use(id_, port):
    return {"type": "tool_use", "id": id_, "name": "get_tide", "input": {"port": port}}


def tool_result(id_, content, **fields):
    return {"type": "tool_result", "tool_use_id": id_, "content": content, **fields}


def assistant(content):
    return [{"role": "assistant", "content": content}]
