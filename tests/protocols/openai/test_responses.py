"""`/v1/responses`, read by the `openai` package and checked against its types."""

import re
from itertools import pairwise

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from skipstone.server.settings import ServerSettings
from tests.protocols.openai.test_tools import ROOMY, THINKER, TIDE, TWO_CALLS, complete
from tests.server.fakes import says
from tests.server.harness import CHAT, strict_json, submitted_to, user

RESPONSES = "/v1/responses"
TOOLS = [
    {"type": "function", "strict": False, "parameters": None} | t
    for t in ({"name": "get_time"}, TIDE)
]
WEB = {"type": "web_search"}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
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


def typed_events_of(server, **body):
    events = events_of(server, **body)
    for event in events:
        EVENT.validate_python(event)
    return events


def prompted(server, path=RESPONSES, **body):
    """The prompt that the model gets for a request, and the reply."""
    seen = submitted_to(server.model)
    reply = server.http.post(path, json={"max_tokens": 1, **body})
    assert reply.status_code == 200, reply.text
    return server.model.tokenizer.decode(seen[0].prompt), reply.json()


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
    events = typed_events_of(server, **body)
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
    assert "".join(of("function_call_arguments.delta", "delta")) == '{}{"port": "Hull"}'
    assert of("function_call_arguments.done", "arguments") == ["{}", '{"port": "Hull"}']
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


def test_a_waiting_stream_gets_events_rather_than_comments(serve_fake):
    server = serve_fake(ServerSettings(heartbeat_s=0.01), script=says("ok"))
    server.backend.hold()
    with server.openai.responses.stream(model="fake", input="Hi") as events:
        waiting = [next(events) for _ in range(5)]
        server.backend.release()
        assert events.get_final_response().output_text == "ok"
    assert [event.type for event in waiting[1:]] == ["response.in_progress"] * 4
    assert [event.sequence_number for event in waiting] == list(range(5))


def test_reasoning_comes_back_through_whichever_field_a_client_keeps(serve_fake):
    server = serve_fake(template=THINKER, script=says("Hm, é.</think>Yes."))
    asked = {"reasoning": {"summary": "auto"}, "include": ["reasoning.encrypted_content"]}
    events = typed_events_of(server, input="Hi", **asked)
    deltas = [e["delta"] for e in events if e["type"] == "response.reasoning_summary_text.delta"]
    thought, answer = events[-1]["response"]["output"]
    assert "".join(deltas) == thought["summary"][0]["text"] == "Hm, é."
    for field in ("summary", "content", "encrypted_content"):
        kept = {"type": "reasoning", field: thought[field]}
        prompt, _ = prompted(server, input=[*user("Hi"), kept, answer, *user("Sure?")])
        assert prompt == "Hi|Hm, é.Yes.|Sure?|<think>"
    foreign = {"type": "reasoning", "summary": [], "encrypted_content": "gAAAA"}
    assert prompted(server, input=[*user("Hi"), foreign, answer])[0] == "Hi|Yes.|<think>"
    plain = respond(server, False, input="Hi").output[0]
    assert (plain.summary, plain.encrypted_content) == ([], None)


def test_a_conversation_has_the_tokens_that_it_has_in_chat(smol):
    function = {"name": "get_tide", "arguments": '{"port": "Hull"}'}
    parts = [{"type": "input_text", "text": text} for text in ("Tide?", "At Hull.")]
    later = [{"role": "developer", "content": "Use UTC."}, *user("And so?")]
    items = [
        *user(parts),
        {"role": "assistant", "content": [{"type": "output_text", "text": "Looking."}]},
        {"type": "function_call", "call_id": "c1", **function},
        {"type": "function_call_output", "call_id": "c1", "output": "14:32"},
    ]
    call = {"id": "c1", "type": "function", "function": function}
    messages = [
        {"role": "system", "content": "Be brief."},
        *user([part | {"type": "text"} for part in parts]),
        {"role": "assistant", "content": "Looking.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "14:32"},
    ]
    tools = [{"type": "function", "function": TIDE}]
    chat = smol.http.post(f"{CHAT}/render", json={"messages": messages + later, "tools": tools})
    asked = {"instructions": "Be brief.", "input": items + later}
    asked["tools"] = [{"type": "function", **TIDE}]
    ids = chat.json()["token_ids"]
    assert smol.openai.responses.input_tokens.count(**asked).input_tokens == len(ids)
    asked["tools"], asked["input"] = [], items[:2] + later  # A shorter one, as this one runs.
    messages[2:] = [{"role": "assistant", "content": "Looking."}]
    assert prompted(smol, **asked)[0] == prompted(smol, CHAT, messages=messages + later)[0]


def test_truncation_leaves_out_the_oldest_turns_and_seldom_moves_its_cut(serve_fake):
    server, items, prompts = serve_fake(script=says("ok")), [], []
    asked = {"instructions": "Rules", "truncation": "auto"}
    for turn in range(30):
        items += user(f"question {turn:02}".ljust(30, "."))
        prompt, reply = prompted(server, input=items, **asked)
        assert prompt.startswith("Rules|question")
        assert prompt.endswith(f"{items[-1]['content']}|")
        assert ("question 00" in prompt) == ("warnings" not in reply)
        prompts.append(prompt)
        items.append({"role": "assistant", "content": "ok"})
    assert 1 <= sum(not new.startswith(old) for old, new in pairwise(prompts)) <= 4
    counted = server.openai.responses.input_tokens.count(input=items[:-1], **asked)
    assert counted.input_tokens == len(prompt)
    for fields in ({"input": items}, {"input": "a" * 600, **asked}):
        assert server.refusal(RESPONSES, fields)["code"] == "context_length_exceeded"


def test_truncation_keeps_a_tool_loop_s_question_and_each_result_s_call(serve_fake):
    items = user("Find it.")
    for step in range(20):
        items.append({"type": "function_call", "call_id": f"c{step}", "name": f"look{step}"})
        items.append({"type": "function_call_output", "call_id": f"c{step}", "output": "no" * 20})
    prompt, _ = prompted(serve_fake(max_model_len=1024), input=items, truncation="auto")
    called = re.findall(r'"name": "(\w+)"', prompt)
    assert prompt.startswith("Find it.|")
    assert called == re.findall(r"result of (\w+)", prompt)
    assert 1 < len(called) < 20
    assert called[-1] == "look19"


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "No response with"),
        ({"background": True}, "background", "cannot honour"),
        ({"n": 2}, "n", "cannot honour"),
        ({"kv_transfer_params": {"include_output_tokens": True}}, "kv_transfer_params", "honour"),
        ({"input": []}, "input", "`input` is empty"),
        ({"input": "a" * 600}, "input", "context"),
        ({"input": [{"type": "item_reference"}]}, "input[0]", "item_reference"),
        ({"input": [{"id": "msg_1"}]}, "input[0]", "No item with"),
        ({"input": [7]}, "input[0]", "must be an object"),
        ({"input": None}, "input", "required"),
        ({"input": [{"content": "a"}], "instructions": "b"}, "input[0]", "`input[0]` needs a"),
        ({"tools": [WEB, {"type": "function", "name": "a\n"}]}, "tools[1]", "`tools[1]` needs"),
        ({"tools": [{"type": "namespace", "name": "a"}]}, "tools[0]", "list of `tools`"),
        ({"tools": [WEB], "tool_choice": WEB}, "tool_choice", "hosted"),
        ({"tools": [WEB], "tool_choice": "required"}, "tool_choice", "hosted"),
        ({"max_output_tokens": -3}, "max_output_tokens", "max_output_tokens"),
    ],
)
def test_a_bad_field_is_named(serve_fake, fields, param, words):
    error = serve_fake().refusal(RESPONSES, {"input": "Hi", **fields})
    assert error["param"] == param
    assert words in error["message"]
