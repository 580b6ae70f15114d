"""One conversation gives the same tokens, whichever protocol carries it."""

import json

import pytest

from tests.protocols.openai.test_tools import ROOMY, TIDE
from tests.server.harness import submitted_to

SYSTEM, QUESTION, THOUGHT, SAID = "Be brief.", "When are the tides?", "Two ports.", "Let me look."
ANSWER, FOLLOW_UP, LIMIT = "At 14:32 and 15:10.", "Et à Wick ?", 12
CALLS = [("c0", {"port": "Hull"}, "14:32"), ("c1", {"port": "Leith"}, "15:10")]
# It prints each field that a protocol could spell in its own way.
NATIVE = (
    "{{ tools | tojson }}{% for m in messages %}<{{ m.role }}>{{ m.reasoning_content }}"
    "{{ m.name }}:{{ m.content }}{% for c in m.tool_calls or [] %}<tool_call>\n"
    "{{ c.function | tojson }}\n</tool_call>{% endfor %}{% endfor %}{{ reasoning_effort }}"
    "{{ enable_thinking }}"
)


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


ENDING = [turn("assistant", ANSWER), turn("user", FOLLOW_UP)]


def through_chat(post):
    calls = [
        {"id": id_, "function": {"name": "get_tide", "arguments": json.dumps(arguments)}}
        for id_, arguments, _ in CALLS
    ]
    reply = post(
        "/v1/chat/completions",
        messages=[
            turn("system", SYSTEM),
            turn("user", QUESTION),
            turn("assistant", SAID, reasoning_content=THOUGHT, tool_calls=calls),
            *(turn("tool", result, tool_call_id=id_) for id_, _, result in CALLS),
            *ENDING,
        ],
        tools=[{"type": "function", "function": TIDE}],
        reasoning_effort="low",
        max_tokens=LIMIT,
        temperature=0,
    )
    return reply["choices"][0]["message"]["content"], reply["usage"]["completion_tokens"]


def through_responses(post):
    call = {"type": "function_call", "name": "get_tide"}
    reply = post(
        "/v1/responses",
        instructions=SYSTEM,
        input=[
            turn("user", QUESTION),
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": THOUGHT}]},
            turn("assistant", [{"type": "output_text", "text": SAID}]),
            *(call | {"call_id": id_, "arguments": json.dumps(given)} for id_, given, _ in CALLS),
            *({"type": "function_call_output", "call_id": id_, "output": r} for id_, _, r in CALLS),
            *ENDING,
        ],
        tools=[{"type": "function", **TIDE}],
        reasoning={"effort": "low"},
        max_output_tokens=LIMIT,
        temperature=0,
    )
    return reply["output"][0]["content"][0]["text"], reply["usage"]["output_tokens"]


def through_messages(post):
    blocks = [
        {"type": "thinking", "thinking": THOUGHT, "signature": "any"},
        {"type": "text", "text": SAID},
        *({"type": "tool_use", "id": id_, "name": "get_tide", "input": a} for id_, a, _ in CALLS),
    ]
    results = [{"type": "tool_result", "tool_use_id": id_, "content": r} for id_, _, r in CALLS]
    tool = {"input_schema": TIDE["parameters"], "name": "get_tide"}
    reply = post(
        "/v1/messages",
        system=[{"type": "text", "text": SYSTEM}],
        messages=[
            turn("user", QUESTION),
            turn("assistant", blocks),
            turn("user", results),
            *ENDING,
        ],
        tools=[tool | {"description": TIDE["description"]}],
        output_config={"effort": "low"},
        max_tokens=LIMIT,
        temperature=0,
    )
    return reply["content"][0]["text"], reply["usage"]["output_tokens"]


def through_ollama(post):
    calls = [{"function": {"name": "get_tide", "arguments": given}} for _, given, _ in CALLS]
    reply = post(
        "/api/chat",
        messages=[
            turn("system", SYSTEM),
            turn("user", QUESTION),
            turn("assistant", SAID, thinking=THOUGHT, tool_calls=calls),
            *(turn("tool", result, tool_name="get_tide") for _, _, result in CALLS),
            *ENDING,
        ],
        tools=[{"type": "function", "function": TIDE}],
        think="low",
        options={"num_predict": LIMIT, "temperature": 0},
        stream=False,
    )
    return reply["message"]["content"], reply["eval_count"]


@pytest.mark.parametrize("real", [False, True], ids=["native template", "real model"])
def test_every_protocol_gives_the_same_prompt_and_reply(request, serve_fake, monkeypatch, real):
    server = request.getfixturevalue("smol") if real else serve_fake(template=NATIVE, **ROOMY)
    monkeypatch.setattr(server.model, "submit", server.model.submit)  # To restore it afterwards.
    submitted = submitted_to(server.model)

    def post(path, **body):
        response = server.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    protocols = (through_chat, through_responses, through_messages, through_ollama)
    replies = [through(post) for through in protocols]
    assert [each.prompt for each in submitted] == [submitted[0].prompt] * 4
    assert replies == [replies[0]] * 4
    assert replies[0][0]
    prompt = server.model.tokenizer.decode(submitted[0].prompt)
    expected = [SYSTEM, TIDE["description"], SAID, "Leith", "15:10", FOLLOW_UP]
    assert all(words in prompt for words in expected + ([] if real else [THOUGHT, "lowTrue"]))
