"""The `ollama` package, as an app would use it."""

import json

import ollama

from tests.server.harness import submitted_to

CHAT, GENERATE = "/api/chat", "/api/generate"


def client_of(server, **headers):
    return ollama.Client(str(server.http.base_url), headers=headers, timeout=120, trust_env=False)


def chat(server, stream, messages, **fields):
    """The reply's last line, with the whole message."""
    with client_of(server) as client:
        reply = client.chat(server.model.name, messages, stream=stream, **fields)
        *_, last = lines = list(reply) if stream else [reply]
    assert [line.done for line in lines] == [False] * (len(lines) - 1) + [True]
    last.logprobs = [entry for line in lines for entry in line.logprobs or ()]
    last.message = ollama.Message(
        role=last.message.role,
        content="".join(line.message.content for line in lines),
        thinking="".join(line.message.thinking or "" for line in lines),
        tool_calls=[call for line in lines for call in line.message.tool_calls or ()],
    )
    return last


def sent(server, path, **body):
    """The request that the engine gets, its prompt's text, and the reply's warnings."""
    submitted = submitted_to(server.model)
    body["options"] = {"num_predict": 1, **body.get("options", {})}
    response = server.http.post(path, json=body)
    assert response.status_code == 200, response.text
    warnings = json.loads(response.text.splitlines()[-1]).get("warnings", [])
    return submitted[0], server.model.tokenizer.decode(submitted[0].prompt), warnings
