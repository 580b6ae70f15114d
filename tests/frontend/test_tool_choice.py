"""Calls held to their schemas, in every format, with markers as text and as special tokens."""

import json

import jsonschema
import pytest

from skipstone.chat.formats import CALL_FORMATS
from skipstone.chat.formats.base import Call
from skipstone.chat.formats.harmony import FINAL
from skipstone.chat.settings import ChatSettings
from tests.frontend.test_constraints import FLAG, as_format, having
from tests.protocols.openai.test_responses import respond
from tests.protocols.openai.test_tools import THINKER, TOOLS, TWO_CALLS, calls_of, complete
from tests.server.fakes import says, with_specials
from tests.server.harness import CHAT, user

FORMATS = list({type(form): name for name, form in CALL_FORMATS.items()}.values())
SMALL = {"type": "integer", "minimum": 3, "maximum": 40}
# Every value is bounded, so that a model that writes at random soon finishes.
BOUNDED = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "count": {"anyOf": [SMALL, {"type": "null"}]},
        "either": {"anyOf": [SMALL, {"type": "string", "maxLength": 2}]},
        "mood": {"$ref": "#/$defs/Mood"},
        "note": {"type": ["string", "null"], "minLength": 1, "maxLength": 3},
        "on": {"type": "boolean"},
        "stops": {"type": "array", "items": having(at={"$ref": "#/$defs/Mood"}), "maxItems": 2},
    },
    "required": ["code", "stops"],
    "$defs": {"Mood": {"enum": ["calm", "calmer", 'say "no"']}},
}
FREE = {"type": "object", "properties": {"a": {}, "b": {"type": "object"}, "c": {"type": "string"}}}
SET = having(ids={"type": "array", "items": SMALL, "uniqueItems": True, "maxItems": 1})
NAMED = {"type": "function", "function": {"name": "get_tide"}}


def tool(name, parameters=None, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


@pytest.fixture(params=[False, True], ids=["text", "special"])
def speaking(request, serve_fake):
    """`speaking(format, text)` serves a model of that format that would like to write the text."""

    def start(name, text=""):
        form = CALL_FORMATS[name]
        tokenizer = with_specials(*filter(None, (form.opening, *form.markers) * request.param))
        script = tokenizer.encode(f"{text}<|end|>") if text else None
        server = serve_fake(tokenizer=tokenizer, script=script, max_model_len=2048)
        server.model.chat.configure(ChatSettings(tool_call_parser=name))
        return server

    return start


@pytest.mark.parametrize("name", FORMATS)
def test_a_random_model_makes_only_valid_calls(speaking, name):
    tools = [tool("plan", BOUNDED), tool("plan_b", FLAG), tool("rest")]
    fields = {"tool_choice": "required", "parallel_tool_calls": False, "n": 20, "seed": 5}
    fields["temperature"] = 50
    schemas, called = {"plan": BOUNDED, "plan_b": FLAG, "rest": having()}, set()
    for choice in complete(speaking(name), False, tools=tools, **fields).choices:
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        ((function, arguments),) = calls_of(choice)
        jsonschema.validate(json.loads(arguments), schemas[function])
        called.add(function)
    assert called == schemas.keys()


@pytest.mark.parametrize("name", FORMATS)
def test_calls_in_the_model_s_own_spelling_pass_unchanged(speaking, name):
    form = CALL_FORMATS[name]
    plan = {"code": "07", "count": None, "mood": "calmer", "stops": [{"at": "calm"}]}
    calls = [Call("free", {"a": 5, "b": {"k": [1, "x"]}, "c": 'a <b> "é"\nline'})]
    if form.separator is not None:
        calls += [Call("plan", plan), Call("any", {"key": "value"})]
    text = (form.separator or "").join(map(form.write, calls)).replace("}][TOOL_CALLS][", "}, ")
    tools = [tool("plan", BOUNDED), tool("free", FREE), tool("any", {"type": "object"})]
    server = speaking(name, text)
    for mode in ({}, {"tool_choice": "required"}, {"response_format": as_format(FLAG)}):
        (choice,) = complete(server, True, tools=tools, **mode).choices
        assert [(each, json.loads(arguments)) for each, arguments in calls_of(choice)] == calls


@pytest.mark.parametrize("name", FORMATS)
def test_in_auto_text_is_free_and_a_call_that_opens_is_valid(speaking, name):
    wrong = CALL_FORMATS[name].write(Call("flag", {"no": True}))
    (choice,) = complete(speaking(name, wrong), False, tools=[tool("flag", FLAG)]).choices
    assert calls_of(choice) == [("flag", '{"ok": true}')]
    for text, mode in [('{"name": "Ada"} flag', {}), ('{"ok": true}', {"guided_json": FLAG})]:
        server = speaking(name, FINAL + text if name == "openai" else text)
        (choice,) = complete(server, False, tools=[tool("flag")], **mode).choices
        assert (choice.message.content, calls_of(choice)) == (text, [])


def test_a_space_after_the_name_does_not_free_a_glm_call(speaking):
    server = speaking("glm4", 'flag \n{"no": true}')
    (choice,) = complete(server, False, tools=[tool("flag", FLAG)]).choices
    assert calls_of(choice) == [("flag", '{"ok": true}')]


def test_line_ends_between_glm_s_tags_pass(speaking):
    text = "<tool_call>flag\n<arg_key>ok</arg_key>\n<arg_value>true</arg_value>\n</tool_call>"
    server, fields = speaking("glm45", text), {"return_token_ids": True}
    (choice,) = complete(server, False, tools=[tool("flag", FLAG)], **fields).choices
    assert server.model.tokenizer.decode(choice.token_ids) == f"{text}<|end|>"


@pytest.mark.parametrize("mode", ["required", NAMED, "none"], ids=str)
def test_a_real_model_obeys_tool_choice_whatever_it_is_told(smol, stream, mode):
    port = having(port={"type": "string", "maxLength": 12})
    fields = {"tool_choice": mode, "temperature": 0, "max_tokens": 12 if mode == "none" else 50}
    reply = complete(smol, stream, user("Hello"), tools=[tool("get_tide", port)], **fields)
    calls = calls_of(reply.choices[0])
    assert bool(calls) == (mode != "none")
    for _, arguments in calls:
        jsonschema.validate(json.loads(arguments), port)


def test_a_call_that_a_limit_cuts_is_never_content_nor_valid_json(serve_fake, stream):
    text = TWO_CALLS.partition("\n<tool_call>")[0]
    server = serve_fake(script=says(text), max_model_len=2048)
    for limit in range(1, len(text) + 2):
        fields = {"tools": TOOLS, "tool_choice": "required", "max_tokens": limit}
        (choice,) = complete(server, stream, **fields).choices
        opened = text.index("{}") + 1
        expected = [("get_time", "{}" if limit > opened + 1 else "{")]
        assert calls_of(choice) == (expected if limit >= opened else [])
        assert not choice.message.content
        assert choice.finish_reason == ("length" if limit <= len(text) else "tool_calls")


def test_a_named_call_follows_the_reasoning(serve_fake, stream):
    second = TWO_CALLS.partition("</tool_call>\n")[2]
    script = says(f"Hm.</think>\n\n{second.replace('tide', 'time')}\n{second}")
    server = serve_fake(template=THINKER, script=script, max_model_len=2048)
    (choice,) = complete(server, stream, tools=TOOLS, tool_choice=NAMED).choices
    assert (choice.message.reasoning, calls_of(choice)) == (
        "Hm.",
        [("get_tide", '{"port": "Hull"}')],
    )


def test_a_keyword_that_cannot_be_enforced_is_refused_or_reported(serve_fake, stream):
    text = CALL_FORMATS["hermes"].write(Call("pick", {"idz": [4]}))
    server = serve_fake(script=says(text), max_model_len=2048)
    for fields in [
        {"tools": [tool("pick", SET, strict=True)]},
        {"tools": [tool("pick", SET, strict=True)], "tool_choice": "required"},
    ]:
        error = server.refusal(CHAT, {"messages": user("Hi"), "stream": stream, **fields})
        assert error["param"] == "tools"
        assert "'pick'" in error["message"]
        assert "`uniqueItems`" in error["message"]
    warnings = ["Calls of 'pick' are not held to `uniqueItems` (at ids)."]
    reply = complete(server, stream, tools=[tool("pick", SET)])
    assert calls_of(reply.choices[0]) == [("pick", '{"ids": [4]}')]
    last = server.events(CHAT, messages=user("Hi"), tools=[tool("pick", SET)])[-1]
    assert last["warnings"] == warnings
    flat = [{"type": "function", "name": "pick", "parameters": SET}]
    response = respond(server, stream, input="Hi", tools=flat, tool_choice="required")
    assert (response.output[0].arguments, response.warnings) == ('{"ids": [4]}', warnings)
    reply = complete(server, False, tools=[tool("pick", {"type": "array"})])
    assert calls_of(reply.choices[0]) == [("pick", '{"idz": [4]}')]
    assert "any arguments" in reply.warnings[0]


def test_a_keyword_that_cannot_be_enforced_frees_no_other(serve_fake):
    schema = having(**SET["properties"], day={"type": "string", "format": "date"})
    text = CALL_FORMATS["hermes"].write(Call("pick", {"ids": [4], "day": "next Monday"}))
    server = serve_fake(script=says(text), max_model_len=2048)
    reply = complete(server, False, tools=[tool("pick", schema)])
    assert reply.warnings == ["Calls of 'pick' are not held to `uniqueItems` (at ids)."]
    ((_, arguments),) = calls_of(reply.choices[0])
    jsonschema.validate(json.loads(arguments), schema, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize("name", ["qwen3_xml", "glm47"])
def test_bare_text_never_reads_as_a_number_that_is_not_listed(speaking, name):
    schema = having(limit={"anyOf": [{"type": "string", "maxLength": 1}, {"const": 0}]})
    server = speaking(name, CALL_FORMATS[name].write(Call("cap", {"limit": 7})))
    fields = {"tools": [tool("cap", schema)], "parallel_tool_calls": False}
    (choice,) = complete(server, False, **fields).choices
    ((_, arguments),) = calls_of(choice)
    jsonschema.validate(json.loads(arguments), schema)


@pytest.mark.parametrize("name", ["qwen3_xml", "gemma4"])
def test_a_keyword_that_bare_text_cannot_be_held_to_is_named(serve_fake, name):
    server = serve_fake(max_model_len=2048)
    server.model.chat.configure(ChatSettings(tool_call_parser=name))
    tools = [tool("a", having(day={"type": "string", "format": "ipv6"}), strict=True)]
    assert "`format`" in server.refusal(CHAT, {"messages": user("Hi"), "tools": tools})["message"]


def test_only_a_json_answer_can_go_with_tools(serve_fake):
    body = {"messages": user("Hi"), "tools": TOOLS, "guided_regex": "a"}
    server = serve_fake(max_model_len=2048)
    assert server.refusal(CHAT, body)["param"] == "guided_regex"
    assert server.ask(**body, tool_choice="none").text == "a"
