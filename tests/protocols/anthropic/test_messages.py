"""`/v1/messages`, read by the `anthropic` package."""

import json
from types import SimpleNamespace

import anthropic
import pytest

from skipstone.frontend.events import CallArguments, CallInterrupted, CallStarted, Finished
from skipstone.protocols.anthropic.messages import MessagesBody
from skipstone.server.settings import ServerSettings
from tests.protocols.anthropic.client import (
    GET_TIDE,
    MESSAGES,
    TOOLS,
    assistant,
    client_of,
    create,
    prompt_of,
    text,
    tool_result,
    tool_use,
)
from tests.protocols.openai.test_tools import PORT, ROOMY, THINKER, TWO_CALLS
from tests.server.fakes import says
from tests.server.harness import submitted_to, user

WEB_SEARCH = {"type": "web_search_20250305", "name": "web_search", "max_uses": 8}


def calls_of(message):
    return [(block.name, block.input) for block in message.content if block.type == "tool_use"]


def events_of(data):
    frames = [frame.split("\n") for frame in data.strip().split("\n\n")]
    events = [json.loads(line.removeprefix("data: ")) for _, line in frames]
    assert [name for name, _ in frames] == [f"event: {event['type']}" for event in events]
    return events


def test_thinking_text_and_calls_are_blocks_that_return_as_history(serve_fake, stream):
    server = serve_fake(template=THINKER, script=says(f"Hm.</think>Wait.\n{TWO_CALLS}"), **ROOMY)
    message = create(server, stream, tools=TOOLS)
    thought, said, *calls = message.content
    assert (thought.thinking, bool(thought.signature), said.text) == ("Hm.", True, "Wait.")
    assert calls_of(message) == [("get_time", {}), ("get_tide", {"port": "Hull"})]
    assert (message.stop_reason, message.stop_sequence) == ("tool_use", None)
    assert message.usage.output_tokens_details.thinking_tokens == 3

    results = [tool_result(call.id, f"From {call.name}.") for call in calls]
    history = [*user("Hi"), *assistant(message.to_dict()["content"]), *user(results)]
    prompt, warnings = prompt_of(server, history, tools=TOOLS)
    assert all(words in prompt for words in ("Hm.Wait.", "Hull", "get_tide is:\nFrom get_tide."))
    assert not warnings


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fields", "said", "reason", "sequence"),
    [
        ({}, "One. Two.", "end_turn", None),
        ({"max_tokens": 3}, "One", "max_tokens", None),
        ({"max_tokens": 0}, "", "max_tokens", None),
        ({"stop_sequences": ["x", " Tw"]}, "One.", "stop_sequence", " Tw"),
        ({"messages": user("x" * 509)}, "On", "model_context_window_exceeded", None),
    ],
)
def test_a_reply_says_why_it_stopped(serve_fake, stream, fields, said, reason, sequence):
    message = create(serve_fake(script=says("One. Two.")), stream, **fields)
    assert [block.text for block in message.content] == [said]
    assert (message.stop_reason, message.stop_sequence) == (reason, sequence)


@pytest.mark.slow
def test_a_call_that_the_limit_cuts_is_not_tool_use(serve_fake, stream):
    server = serve_fake(script=says(TWO_CALLS), **ROOMY)
    message = create(server, stream, tools=TOOLS, max_tokens=len(TWO_CALLS) - 18)
    assert (message.stop_reason, calls_of(message)[0]) == ("max_tokens", ("get_time", {}))
    assert stream or len(calls_of(message)) == 1


def test_half_a_call_streams_in_pieces_and_is_left_out_of_a_whole_reply(serve_fake):
    body = MessagesBody(messages=user("Hi"), max_tokens=99)
    renderer = body.renderer(body.prepare(serve_fake().model), "msg")
    summary = SimpleNamespace(
        prompt_tokens=3, cached_tokens=0, completion_tokens=9, reasoning_tokens=0
    )
    steps = [
        [CallStarted("c0", "get_tide", 0), CallArguments('{"port"', 0)],
        [CallArguments(': "Hu', 0)],
        [CallInterrupted(0), Finished("stop", None)],
    ]
    frames = [renderer.stream(SimpleNamespace(events=step, summary=summary)) for step in steps]
    first, (second,), (stop, ending, _) = (events_of(frame.decode()) for frame in frames)
    assert [event["delta"]["partial_json"] for event in (first[1], second)] == ['{"port"', ': "Hu']
    assert stop == {"type": "content_block_stop", "index": 0}
    assert ending["delta"]["stop_reason"] == "max_tokens"
    assert renderer.reply()["content"] == [text("")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ({"type": "auto"}, ["get_time", "get_tide"]),
        ({"type": "auto", "disable_parallel_tool_use": True}, ["get_time"]),
        ({"type": "none"}, []),
    ],
)
def test_tool_choice_limits_the_calls(serve_fake, choice, names):
    server = serve_fake(script=says(TWO_CALLS), **ROOMY)
    message = create(server, False, tools=TOOLS, tool_choice=choice)
    assert [name for name, _ in calls_of(message)] == names


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({}, "<think>"),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}}, "low<think>"),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, "<think>"),
        ({"thinking": {"type": "disabled"}}, ""),
        ({"thinking": {"type": "between_tools"}, "output_config": {"effort": "low"}}, "low"),
    ],
)
def test_each_type_of_thinking_reaches_the_template(serve_fake, fields, ending):
    assert prompt_of(serve_fake(template=THINKER), **fields) == (f"Hi|{ending}", [])


@pytest.mark.slow
def test_a_budget_closes_the_thinking(serve_fake):
    server = serve_fake(template=THINKER, script=says("a" * 40))
    message = create(server, False, thinking={"type": "enabled", "budget_tokens": 5})
    assert [block.type for block in message.content] == ["thinking", "text"]
    assert message.content[0].thinking == "a" * 5


@pytest.mark.slow
def test_omitted_thinking_returns_in_its_signature(serve_fake, stream):
    server = serve_fake(template=THINKER, script=says("Hm é.</think>Yes."))
    message = create(server, stream, thinking={"type": "adaptive", "display": "omitted"})
    assert message.content[0].thinking == ""
    history = [*user("a"), *assistant(message.to_dict()["content"]), *user("b")]
    assert prompt_of(server, history) == ("a|Hm é.Yes.|b|<think>", [])


@pytest.mark.slow
def test_a_last_message_of_the_assistant_s_is_continued(serve_fake, stream):
    server, messages = serve_fake(script=says(" noon.")), [*user("When?"), *assistant("At")]
    assert prompt_of(server, messages)[0] == "When?|At"
    assert create(server, stream, messages).content[0].text == " noon."
    assert prompt_of(server, [*user("When?"), *assistant("")])[0] == "When?|"


@pytest.mark.slow
def test_a_format_and_the_sampling_fields_are_honoured(serve_fake):
    server = serve_fake()
    submitted = submitted_to(server.model)
    schema = PORT | {"properties": {"port": {"const": "Hull"}}, "additionalProperties": False}
    form = {"format": {"type": "json_schema", "schema": schema}}
    message = create(server, False, output_config=form, temperature=0.5, top_k=7, top_p=0.25)
    assert json.loads(message.content[0].text) == {"port": "Hull"}
    params = submitted[0].params
    assert (params.temperature, params.top_k, params.top_p) == (0.5, 7, 0.25)


def test_blocks_that_hold_text_reach_the_model(serve_fake):
    source = {"type": "text", "media_type": "text/plain", "data": "Ebb at six."}
    found = {"type": "search_result", "title": "Leith", "source": "p. 2", "content": [text("Low.")]}
    results = [
        {"type": "document", "title": "Almanac", "source": source},
        tool_result("a", "No such port.", is_error=True),
        tool_result("b", [found, {"type": "tool_reference", "tool_name": "get_time"}]),
    ]
    calls = [tool_use("a", "Hul"), tool_use("b", "Leith")]
    prompt, warnings = prompt_of(
        serve_fake(**ROOMY), [*user("Hi"), *assistant(calls), *user(results)]
    )
    expected = ["The call failed:\nNo such port.", "Leith\np. 2\nLow.", "get_time is available"]
    places = [prompt.index(words) for words in (*expected, "Almanac\nEbb at six.")]
    assert (places, warnings) == (sorted(places), [])


@pytest.mark.slow
def test_system_messages_change_the_tools_and_expire(serve_fake):
    added = {"type": "tool_definition", "definition": GET_TIDE | {"name": "get_wind"}}
    changes = [
        {"type": "tool_addition", "tool": added},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "get_time"}},
    ]
    once = {"role": "system", "content": "Be brief.", "clear_at": "next_user_message"}
    server, messages = (
        serve_fake(**ROOMY),
        [*user("a"), {"role": "system", "content": changes}, once],
    )
    prompt, _ = prompt_of(server, messages, tools=TOOLS)
    assert [words in prompt for words in ("get_wind", "get_time", "brief")] == [True, False, True]
    assert "brief" not in prompt_of(server, [*messages, *assistant("b"), *user("c")])[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"tools": [WEB_SEARCH, GET_TIDE]}, "`web_search`"),
        ({"thinking": {"type": "sideways"}}, "sideways"),
        ({"mcp_servers": [{"name": "tides"}]}, "`mcp_servers`"),
        (
            {"messages": [*user("a"), *assistant([{"type": "redacted_thinking"}, text("b")])]},
            "`messages[1]`",
        ),
    ],
)
def test_what_is_left_out_is_named_in_a_warning(serve_fake, stream, fields, named):
    (warning,) = create(serve_fake(**ROOMY), stream, max_tokens=1, **fields).warnings
    assert named in warning


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"max_tokens": None}, "`max_tokens`"),
        ({"messages": []}, "`messages`"),
        ({"messages": ["Hi"]}, "`messages[0]`"),
        ({"messages": user(7)}, "`messages[0].content`"),
        ({"stop_sequences": [""]}, "`stop_sequences`"),
        ({"tools": [WEB_SEARCH, {"input_schema": {}}]}, "`tools[1]`"),
        ({"tools": [{"name": "a", "input_schema": []}]}, "`input_schema`"),
        ({"tools": [{"name": "a", "parameters": PORT}]}, "`input_schema`"),
        ({"tools": [{"type": "function", "function": {"name": "a"}}]}, "`input_schema`"),
        ({"tools": [WEB_SEARCH], "tool_choice": {"type": "any"}}, "`web_search`"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "other"}}, "'other'"),
        ({"thinking": {"type": "enabled", "budget_tokens": -2}}, "`thinking.budget_tokens`"),
        ({"thread": {"type": "create"}}, "`thread`"),
    ],
)
def test_a_bad_field_is_named(serve_fake, fields, named):
    body = {"messages": user("Hi"), "max_tokens": 1, **fields}
    response = serve_fake().http.post(MESSAGES, json=body)
    reply = response.json()
    assert (response.status_code, reply["type"]) == (400, "error")
    assert reply["error"]["type"] == "invalid_request_error"
    assert named in reply["error"]["message"]


def test_the_guards_refuse_in_anthropic_s_shape(serve_fake):
    server = serve_fake(ServerSettings(api_keys=["right"], max_body_bytes=200))
    request = {"model": "fake", "messages": user("Hi"), "max_tokens": 1}

    def refusal(key, **fields):
        with client_of(server, key) as client, pytest.raises(anthropic.APIStatusError) as caught:
            client.messages.create(**request | fields)
        assert caught.value.body["type"] == "error"
        return caught.value.status_code, caught.value.body["error"]["type"]

    assert refusal("wrong") == (401, "authentication_error")
    assert refusal("right", extra_headers={"Origin": "http://a.example"}) == (
        403,
        "permission_error",
    )
    assert refusal("right", model="other") == (404, "not_found_error")
    assert refusal("right", system="x" * 200) == (413, "request_too_large")
    with client_of(server, "right") as client:
        assert client.messages.create(**request).usage.output_tokens == 1


def test_a_stream_that_fails_raises_in_the_client(serve_fake):
    server = serve_fake()
    server.backend.poison = ord("!")
    with pytest.raises(anthropic.APIStatusError) as caught:
        create(server, True, user("!"))
    assert (caught.value.status_code, caught.value.body["type"]) == (200, "error")


def test_a_silent_stream_gets_pings_that_the_client_skips(serve_fake):
    server = serve_fake(ServerSettings(heartbeat_s=0.001), script=says("ok"))
    server.backend.hold()
    body = {"messages": user("Hi"), "max_tokens": 9, "stream": True}
    with server.http.stream("POST", MESSAGES, json=body) as response:
        names = (line for line in response.iter_lines() if line.startswith("event"))
        assert [next(names), next(names)] == ["event: message_start", "event: ping"]
        server.backend.release()
        assert "event: message_stop" in names
    assert create(server, True).content[0].text == "ok"


@pytest.mark.slow
def test_tokens_are_counted_as_a_reply_counts_them_even_past_the_context(serve_fake):
    server = serve_fake(**ROOMY)
    request = {"messages": user("Hi"), "system": "Be brief.", "tools": TOOLS}
    usage = create(server, False, max_tokens=1, **request).usage
    with client_of(server) as client:
        count = client.messages.count_tokens
        assert count(model="fake", **request).input_tokens == usage.input_tokens
        assert count(model="fake", messages=user("x" * 5000)).input_tokens == 5001


@pytest.mark.slow
@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [WEB_SEARCH, GET_TIDE], "tool_choice": {"type": "any"}},
        {"tools": TOOLS, "tool_choice": {"type": "auto", "disable_parallel_tool_use": True}},
        {"thinking": {"type": "disabled"}},
        {"messages": [*user([{"type": "image"}]), *assistant("It is")]},
    ],
)
def test_a_count_has_the_warnings_of_a_reply(serve_fake, fields):
    server = serve_fake(**ROOMY | {"template": THINKER})
    request = {"messages": user([{"type": "image"}]), "system": "Be brief.", **fields}
    message = create(server, False, max_tokens=1, **request)
    with client_of(server) as client:
        count = client.messages.count_tokens(model="fake", **request)
    assert (count.input_tokens, count.warnings) == (message.usage.input_tokens, message.warnings)
    assert "`messages[0]" in count.warnings[-1]


def test_the_client_has_the_id_of_a_request(serve_fake):
    server = serve_fake()
    with client_of(server) as client:
        message = client.messages.create(model="fake", messages=user("Hi"), max_tokens=1)
        with pytest.raises(anthropic.NotFoundError) as caught:
            client.messages.batches.list(extra_headers={"x-request-id": "mine"})
    assert message._request_id == message.id
    assert caught.value.request_id == "mine"


def test_a_real_model_goes_round_a_tool_loop(smol, stream):
    ports = PORT | {"properties": {"port": {"enum": ["Hull", "Leith"]}}}
    request = {"model": smol.model.name, "tools": [GET_TIDE | {"input_schema": ports}]}
    request |= {"max_tokens": 40, "extra_body": {"temperature": 0}}
    messages = user("When is high tide in Hull?")

    def ask(**choice):
        if stream:
            with client.messages.stream(messages=messages, tool_choice=choice, **request) as events:
                message = events.get_final_message()
        else:
            message = client.messages.create(messages=messages, tool_choice=choice, **request)
        messages.extend(assistant(message.content))
        return message

    with client_of(smol) as client:
        for choice in ({"type": "tool", "name": "get_tide"}, {"type": "any"}):
            message = ask(**choice, disable_parallel_tool_use=True)
            (call,) = message.content
            assert (message.stop_reason, call.name) == ("tool_use", "get_tide")
            assert call.input in ({"port": "Hull"}, {"port": "Leith"})
            messages += user([tool_result(call.id, "14:32")])
        assert message.usage.cache_read_input_tokens > 0
        request["max_tokens"] = 8
        assert [block.type for block in ask(type="none").content] == ["text"]
