"""Tool calls and reasoning in chat completions, read by the `openai` package."""

import json

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from skipstone.chat.formats import CALL_FORMATS
from skipstone.chat.formats.base import Call
from skipstone.chat.settings import ChatSettings
from tests.server.fakes import says, with_specials
from tests.server.harness import CHAT, user

PORT = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
TIDE = {"name": "get_tide", "description": "The time of high tide at a port.", "parameters": PORT}
TOOLS = [{"type": "function", "function": tool} for tool in ({"name": "get_time"}, TIDE)]
TWO_CALLS = (
    '<tool_call>\n{"name": "get_time", "arguments": {}}\n</tool_call>\n'
    '<tool_call>\n{"name": "get_tide", "arguments": {"port": "Hull"}}\n</tool_call>'
)
THINKER = (
    "{% for m in messages %}{{ m.reasoning_content }}{{ m.content }}|{% endfor %}"
    "{{ reasoning_effort }}{% if enable_thinking is not false %}<think>{% endif %}"
)
# Like GLM-4-0414's, it reads `tools`, drops `tool` turns, and has a space after a call's name.
SPACED_GLM4 = (
    "{% if tools %}<|system|>{{ tools | tojson }}{% endif %}"
    "{% for m in messages if m.role != 'tool' %}<|{{ m.role }}|>"
    "{{ m.metadata ~ ' ' if m.metadata else '' }}\n{{ m.content }}{% endfor %}<|assistant|>"
)
FORMATS = list({type(form): name for name, form in CALL_FORMATS.items()}.values())
ROOMY = {"max_model_len": 2048}


def complete(server, stream, messages=None, **fields):
    """The whole reply; for a stream, as the package's own helper adds it up."""
    tools = {"tools": fields.pop("tools")} if "tools" in fields else {}
    request = {"model": server.model.name, "messages": messages or user("Hi"), **tools}
    if not stream:
        return server.openai.chat.completions.create(**request, extra_body=fields)
    state = ChatCompletionStreamState()
    for chunk in server.openai.chat.completions.create(**request, stream=True, extra_body=fields):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def calls_of(choice):
    return [
        (call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()
    ]


def prompt_of(server, messages=None, **fields):
    ids = complete(server, False, messages, return_token_ids=True, max_tokens=1, **fields)
    return server.model.tokenizer.decode(ids.prompt_token_ids)


def test_each_streamed_call_has_its_index_id_and_name(serve_fake):
    server = serve_fake(script=says(TWO_CALLS), **ROOMY)
    events = server.events(CHAT, messages=user("Hi"), tools=TOOLS)
    _, *deltas, _ = [event["choices"][0]["delta"] for event in events]
    assert all(delta.keys() == {"tool_calls"} for delta in deltas)
    pieces = [call for delta in deltas for call in delta["tool_calls"]]
    first, second = [piece for piece in pieces if "id" in piece]
    assert (first["index"], second["index"]) == (0, 1)
    assert first["id"] != second["id"]
    assert (first["function"]["name"], second["function"]["name"]) == ("get_time", "get_tide")
    for index, arguments in enumerate(["{}", '{"port": "Hull"}']):
        texts = [piece["function"]["arguments"] for piece in pieces if piece["index"] == index]
        assert "".join(texts) == arguments
    assert events[-1]["choices"][0]["finish_reason"] == "tool_calls"


def serve_call(serve_fake, name, port):
    text = CALL_FORMATS[name].write(Call("get_tide", {"port": port}))
    server = serve_fake(script=says(text), **ROOMY)
    server.model.chat.configure(ChatSettings(tool_call_parser=name))
    return server


@pytest.mark.parametrize("name", FORMATS)
def test_a_long_argument_arrives_in_pieces(serve_fake, name):
    port = "Hull " * 80
    events = serve_call(serve_fake, name, port).events(CHAT, messages=user("Hi"), tools=TOOLS)
    calls = [call for e in events for call in e["choices"][0]["delta"].get("tool_calls", ())]
    texts = [call["function"]["arguments"] for call in calls]
    assert "".join(texts) == json.dumps({"port": port})
    assert max(map(len, texts)) < 100


@pytest.mark.parametrize("name", FORMATS)
def test_a_call_that_a_limit_cuts_is_not_content(serve_fake, stream, name):
    server = serve_call(serve_fake, name, "Hull " * 80)
    (choice,) = complete(server, stream, tools=TOOLS, max_tokens=100).choices
    assert (choice.finish_reason, choice.message.content or "") == ("length", "")
    ((function, arguments),) = calls_of(choice)
    assert function == "get_tide"
    assert arguments.startswith('{"port": "Hull Hull')
    assert f'{{"port": "{"Hull " * 80}'.startswith(arguments)


def test_a_call_that_a_stop_string_breaks_is_also_content(serve_fake, stream):
    server = serve_call(serve_fake, "hermes", "Hull and Leith")
    (choice,) = complete(server, stream, tools=TOOLS, stop=" and").choices
    assert calls_of(choice) == [("get_tide", '{"port": "Hull')]
    assert choice.message.content == '<tool_call>\n{"name": "get_tide", "arguments": {"port": "Hull'
    assert choice.finish_reason == "stop"


def test_glm4_s_later_template_gets_its_own_format(serve_fake, stream):
    tokenizer = with_specials("<|assistant|>")
    call = '<|assistant|>get_tide\n{"port": "Hull"}'
    script = tokenizer.encode(f"Looking.{call}{call}<|end|>")
    server = serve_fake(template=SPACED_GLM4, tokenizer=tokenizer, script=script, **ROOMY)
    (choice,) = complete(server, stream, tools=TOOLS).choices
    assert (choice.message.content, choice.finish_reason) == ("Looking.", "tool_calls")
    assert calls_of(choice) == [("get_tide", '{"port": "Hull"}')] * 2
    results = [{"role": "tool", "content": hour} for hour in ("Noon.", "Six.")]
    text = prompt_of(server, [*user("Hi"), choice.message, *results], tools=TOOLS)
    assert 'get_tide \n{"port": "Hull"}<|observation|>\nNoon.' in text


def test_each_choice_has_its_own_calls_and_they_return_as_history(serve_fake, stream):
    server = serve_fake(script=says(TWO_CALLS), **ROOMY)
    reply = complete(server, stream, tools=TOOLS, n=2)
    for choice in reply.choices:
        assert calls_of(choice) == [("get_time", "{}"), ("get_tide", '{"port": "Hull"}')]
        assert choice.message.content == ("" if stream else None)
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": f"Result of {call.function.name}"}
        for call in choice.message.tool_calls
    ]
    text = prompt_of(server, [*user("Hi"), choice.message, *results], tools=TOOLS)
    assert all(words in text for words in ("Hull", "Result of get_time", "Result of get_tide"))
    assert "None" not in text


def test_the_older_functions_field_gets_one_function_call(serve_fake, stream):
    server = serve_fake(script=says(TWO_CALLS), **ROOMY)
    functions = [tool["function"] for tool in TOOLS]
    (choice,) = complete(server, stream, functions=functions).choices
    call = choice.message.function_call
    assert (call.name, call.arguments, choice.finish_reason) == ("get_time", "{}", "function_call")
    assert not choice.message.tool_calls

    result = {"role": "function", "name": call.name, "content": "It is noon."}
    text = prompt_of(server, [*user("Hi"), choice.message, result], functions=functions)
    assert "It is noon." in text

    server = serve_fake(script=says(TWO_CALLS.partition("</tool_call>\n")[2]), **ROOMY)
    forced = complete(server, stream, functions=functions, function_call={"name": "get_tide"})
    assert forced.choices[0].message.function_call.name == "get_tide"


@pytest.mark.parametrize("custom", [{"name": "get_time"}, {"name": []}])
def test_a_tool_s_type_alone_says_whether_it_is_custom(serve_fake, custom):
    server = serve_fake(script=says(TWO_CALLS), **ROOMY)
    (choice,) = complete(server, False, tools=[TOOLS[0] | {"custom": custom}, TOOLS[1]]).choices
    assert [call.type for call in choice.message.tool_calls] == ["function", "function"]


def test_a_custom_tool_is_called_with_plain_text(serve_fake):
    call = {"name": "shell", "arguments": {"input": 'echo "hi"\n'}}
    server = serve_fake(script=says(f"<tool_call>\n{json.dumps(call)}\n</tool_call>"), **ROOMY)
    tools = [{"type": "custom", "custom": {"name": "shell"}}]
    message = complete(server, False, tools=tools).choices[0].message
    (call,) = message.tool_calls
    assert (call.type, call.custom.name, call.custom.input) == ("custom", "shell", 'echo "hi"\n')
    result = {"role": "tool", "tool_call_id": call.id, "content": "hi"}
    assert "echo" in prompt_of(server, [*user("Hi"), message, result], tools=tools)
    for cut in ({"max_tokens": 60}, {"stop": "hi"}):
        assert not complete(server, False, tools=tools, **cut).choices[0].message.tool_calls


@pytest.mark.parametrize(
    ("fields", "count", "reason"),
    [
        ({"parallel_tool_calls": False}, 1, "tool_calls"),
        ({"tool_choice": "none"}, 0, "stop"),
        ({"max_tokens": 20}, 0, "length"),
        ({"max_tokens": 90}, 1, "length"),
    ],
)
def test_a_request_limits_the_calls(serve_fake, stream, fields, count, reason):
    server = serve_fake(script=says(TWO_CALLS), **ROOMY)
    (choice,) = complete(server, stream, tools=TOOLS, **fields).choices
    assert (len(calls_of(choice)), choice.finish_reason) == (count, reason)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "other"}}}, "tool_choice"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice"),
        ({"tools": [{"type": "web_search"}]}, "tools[0]"),
        ({"tools": [{"function": {"name": "get_tide"}}, *TOOLS]}, "tools[2]"),
        ({"tools": [{"function": {"name": "a", "parameters": []}}]}, "tools[0]"),
        ({"functions": [{"name": "a", "parameters": []}]}, "functions[0]"),
        ({"functions": [{"name": "a"}], "function_call": {"name": "b"}}, "function_call"),
        ({"functions": [{"name": "a"}], "tools": TOOLS}, "functions"),
        ({"function_call": {"name": "a"}}, "function_call"),
        ({"thinking_token_budget": -2}, "thinking_token_budget"),
        ({"documents": [{"text": "a"}]}, "documents"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
    ],
)
def test_a_bad_field_is_named(serve_fake, fields, param):
    assert serve_fake().refusal(CHAT, {"messages": user("Hi"), **fields})["param"] == param


def test_a_huge_message_is_refused_with_the_code_that_agents_look_for(serve_fake):
    server, messages = serve_fake(), user("word " * 20_000)
    for path, field in ((CHAT, "messages"), ("/v1/responses", "input")):
        error = server.refusal(path, {field: messages})
        assert (error["code"], error["param"]) == ("context_length_exceeded", field)
        assert "more than" in error["message"]
    assert prompt_of(server, messages, truncate_prompt_tokens=6) == "word |"


def test_reasoning_comes_apart_under_both_names(serve_fake, stream):
    server = serve_fake(template=THINKER, script=says("Hm.</think>\n\nYes."))
    reply = complete(server, stream)
    message = reply.choices[0].message
    assert (message.reasoning, message.reasoning_content, message.content) == ("Hm.", "Hm.", "Yes.")
    hidden = complete(server, stream, include_reasoning=False).choices[0].message
    assert hidden.content == "Yes."
    assert "Hm" not in hidden.model_dump_json()
    assert prompt_of(server, [*user("a"), message, *user("b")]) == "a|Hm.Yes.|b|<think>"


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({"enable_thinking": False}, ""),
        ({"reasoning_effort": "none"}, "none"),
        ({"reasoning_effort": "low"}, "low<think>"),
        ({"enable_thinking": False, "chat_template_kwargs": {"enable_thinking": True}}, "<think>"),
    ],
)
def test_each_client_s_switch_for_thinking_reaches_the_template(serve_fake, fields, ending):
    assert prompt_of(serve_fake(template=THINKER), **fields) == f"Hi|{ending}"


def test_a_continued_message_can_be_echoed(serve_fake, stream):
    server = serve_fake(script=says(" noon."))
    messages = [*user("When?"), {"role": "assistant", "content": "At"}]
    assert prompt_of(server, messages, continue_final_message=True) == "When?|At"
    reply = complete(server, stream, messages, continue_final_message=True, echo=True)
    assert reply.choices[0].message.content == "At noon."


def test_a_tool_reaches_a_real_model_whose_template_ignores_it(smol):
    plain, with_tools = (
        complete(smol, False, max_tokens=1, **fields).usage.prompt_tokens
        for fields in ({}, {"tools": TOOLS})
    )
    assert with_tools > plain + 50


def test_a_real_model_goes_round_a_tool_loop(smol, stream):
    ports = PORT | {"properties": {"port": {"enum": ["Hull", "Leith"]}}}
    tools = [TOOLS[0], {"type": "function", "function": TIDE | {"parameters": ports}}]
    fields = {"tools": tools, "temperature": 0, "max_tokens": 40}
    messages = user("When is high tide in Hull?")
    named = {"type": "function", "function": {"name": "get_tide"}}
    (choice,) = complete(smol, stream, messages, tool_choice=named, **fields).choices
    (call,) = choice.message.tool_calls
    assert call.function.name == "get_tide"
    assert json.loads(call.function.arguments) == {"port": "Hull"}
    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "14:32"}]
    (choice,) = complete(smol, stream, messages, tool_choice="none", **fields).choices
    assert (bool(choice.message.content), calls_of(choice)) == (True, [])  # Too small for more.
    assert "14:32" in prompt_of(smol, messages, tools=tools)


@pytest.mark.parametrize("arguments", [{"command": "ls"}, {"input": ["ls", None]}])
def test_a_custom_call_that_no_grammar_held_keeps_its_arguments(serve_fake, arguments):
    server = serve_fake(script=says(json.dumps({"parameters": arguments, "name": "sh"})), **ROOMY)
    server.model.chat.configure(ChatSettings(tool_call_parser="llama3_json"))
    (choice,) = complete(
        server, False, tools=[{"type": "custom", "custom": {"name": "sh"}}]
    ).choices
    assert [call.custom.input for call in choice.message.tool_calls] == [json.dumps(arguments)]
