"""`/v1/responses`, read by the `openai` package and checked against its types."""

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.protocols.openai.test_tools import ROOMY, THINKER, TIDE, TWO_CALLS, complete
from tests.server.fakes import says
from tests.server.harness import strict_json, user

RESPONSES = "/v1/responses"
TOOLS = [
    {"type": "function", "strict": False, "parameters": None} | t
    for t in ({"name": "get_time"}, TIDE)
]
BUSY = f"Hm.</think>Looking.\n{TWO_CALLS}"


def respond(server, stream, **fields):
    if not stream:
        return server.openai.responses.create(model=server.model.name, **fields)
    with server.openai.responses.stream(model=server.model.name, **fields) as events:
        return list(events)[-1].response


def events_of(server, **body):
    text = server.http.post(RESPONSES, json={**body, "stream": True}).text
    frames = [frame.split("\n") for frame in text.split("\n\n") if frame[:1] not in ("", ":")]
    events = [strict_json(data.removeprefix("data: ")) for _, data in frames]
    assert [name for name, _ in frames] == [f"event: {event['type']}" for event in events]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return events


def test_a_real_model_answers_as_it_does_in_chat(smol, stream):
    question, rule = "What is the capital of France?", "Be brief."
    messages = [{"role": "system", "content": rule}, *user(question)]
    chat = complete(smol, False, messages, temperature=0, max_tokens=40)
    response = respond(
        smol, stream, input=question, instructions=rule, temperature=0, max_output_tokens=40
    )
    assert "Paris" in response.output_text == chat.choices[0].message.content
    assert response.status == "completed"
    assert response.usage.total_tokens == chat.usage.total_tokens


def test_the_events_have_the_api_s_types_and_add_up_to_the_response(serve_fake):
    server = serve_fake(template=THINKER, script=says(BUSY), **ROOMY)
    body = {"input": "Hi", "tools": TOOLS, "top_logprobs": 1}
    events, adapter = events_of(server, **body), pydantic.TypeAdapter(ResponseStreamEvent)
    for event in events:
        adapter.validate_python(event)
    Response.model_validate(server.http.post(RESPONSES, json=body).json())

    def of(name, key):
        return [event[key] for event in events if event["type"] == f"response.{name}"]

    (final,) = of("completed", "response")
    assert events[0]["response"]["output"] == []
    assert final["output"] == of("output_item.done", "item")
    assert of("output_item.added", "output_index") == [0, 1, 2, 3]
    assert (
        "".join(of("reasoning_text.delta", "delta"))
        == "Hm."
        == of("reasoning_text.done", "text")[0]
    )
    assert "".join(of("output_text.delta", "delta")) == "Looking."
    assert of("function_call_arguments.delta", "delta") == ["{}", '{"port": "Hull"}']
    assert "".join(e["token"] for e in of("output_text.done", "logprobs")[0]).endswith("Looking.")
    assert final["mtplx_stats"]["new_prefill_tokens"] == final["usage"]["input_tokens"]


def test_a_reply_s_items_return_as_one_turn(serve_fake, stream):
    seen = []

    def script(history):
        prompt, _, reply = bytes(history).rpartition(b"<think>")
        seen.append(prompt.decode())
        return says("</think>Noon." if b"14:32" in prompt else BUSY)[len(reply)]

    server = serve_fake(template=THINKER, script=script, **ROOMY)
    items = [{"role": "developer", "content": [{"type": "input_text", "text": "B"}]}, *user("Hi")]
    fields = {"instructions": "A", "tools": TOOLS}
    first = respond(server, stream, input=items, **fields)
    kinds = [item.type for item in first.output]
    assert kinds == ["reasoning", "message", "function_call", "function_call"]
    items += first.output
    items += [
        {"type": "function_call_output", "call_id": call.call_id, "output": result}
        for call, result in zip(first.output[2:], ("09:00", "14:32"), strict=True)
    ]
    assert respond(server, stream, input=items, **fields).output_text == "Noon."
    rules, question, reply, results, _ = seen[-1].split("|")
    assert rules.startswith("A\n\nB\n\n")
    assert "high tide" in rules
    assert question == "Hi"
    assert reply.startswith("Hm.Looking.\n<tool_call>")
    assert reply.count("<tool_call>") == 2
    assert "get_time is:\n09:00\n\nThe result of get_tide is:\n14:32" in results


def test_a_cut_reply_is_incomplete_and_an_empty_one_has_a_message(serve_fake, stream):
    cut = respond(serve_fake(script=says("abcdef")), stream, input="Hi", max_output_tokens=3)
    assert (cut.output_text, cut.status, cut.output[0].status) == ("abc", *["incomplete"] * 2)
    assert cut.incomplete_details.reason == "max_output_tokens"
    empty = respond(serve_fake(script=says("")), stream, input="Hi")
    assert [(item.type, item.content[0].text) for item in empty.output] == [("message", "")]


def test_a_failure_ends_the_stream_with_an_error(serve_fake):
    server = serve_fake()
    server.backend.poison = ord("H")
    *_, error, failed = events_of(server, input="Hi")
    assert (error["type"], failed["response"]["status"]) == ("error", "failed")
    with pytest.raises(openai.APIError):
        respond(server, True, input="Hi")


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stores no responses"),
        ({"background": True}, "background", "cannot honour"),
        ({"n": 2}, "n", "cannot honour"),
        ({"kv_transfer_params": {"include_output_tokens": True}}, "kv_transfer_params", "honour"),
        ({"input": []}, "input", "`input` is empty"),
        ({"input": "a" * 600}, "input", "context"),
        ({"input": [{"type": "item_reference"}]}, "input[0]", "item_reference"),
        ({"input": user([{"type": "input_image"}])}, "input[0].content[0]", "input_image"),
        ({"input": [{"content": "a"}], "instructions": "b"}, "input[0]", "`input[0]` needs a"),
        ({"input": [{"type": "function_call", "name": "a", "arguments": "{"}]}, "input[0]", "JSON"),
        ({"tools": [{"type": "web_search"}]}, "tools[0]", "web_search"),
        ({"max_output_tokens": -1}, "max_output_tokens", "max_output_tokens"),
    ],
)
def test_a_bad_field_is_named(serve_fake, fields, param, words):
    error = serve_fake().refusal(RESPONSES, {"input": "Hi", **fields})
    assert error["param"] == param
    assert words in error["message"]
