"""gpt-oss's and Gemma 4's formats from end to end, on scripted models whose configs name no end."""

import json
from typing import NamedTuple

import jsonschema
import pytest

from skipstone.frontend.prepare import prepare
from skipstone.frontend.request import ChatRequest
from tests.chat.families import (
    GEMMA,
    GEMMA_TOKENS,
    HARMONY,
    HARMONY_TOKENS,
    serve_family,
    tokenizer_with,
)
from tests.frontend.test_constraints import FLAG, as_format
from tests.frontend.test_tool_choice import BOUNDED, tool
from tests.protocols.anthropic import client as anthropic
from tests.protocols.ollama import client as ollama
from tests.protocols.openai.test_responses import respond
from tests.protocols.openai.test_tools import ROOMY, TIDE, calls_of, complete
from tests.server.harness import user

NEXT = "<|end|><|start|>assistant"
TOOLS = [{"type": "function", "function": TIDE}]


class Family(NamedTuple):
    template: str
    markers: list[str]
    opening: str  # Of reasoning.
    closing: str
    preamble: str  # Text before a call.
    call: str
    answer: str

    def think(self, text):
        return f"{self.opening}{text}{self.closing}"


GPT_OSS = Family(
    HARMONY,
    HARMONY_TOKENS,
    "<|channel|>analysis<|message|>",
    NEXT,
    f"<|channel|>commentary<|message|>Looking.{NEXT}",
    '<|channel|>commentary to=functions.get_tide <|constrain|>json<|message|>{"port": "Hull"}'
    "<|call|>",
    "<|channel|>final<|message|>%s<|return|>",
)
GEMMA_4 = Family(
    GEMMA,
    GEMMA_TOKENS,
    "<|channel>thought\n",
    "<channel|>",
    "Looking.",
    '<|tool_call>call:get_tide{port:<|"|>Hull<|"|>}<tool_call|><|tool_response>',
    "%s<turn|>",
)
both = pytest.mark.parametrize("family", [GPT_OSS, GEMMA_4], ids=["gpt-oss", "gemma4"])
HULL = [("get_tide", '{"port": "Hull"}')]


@pytest.fixture(
    params=[True, pytest.param(False, marks=pytest.mark.slow)], ids=["special", "added"]
)
def speaking(request, serve_fake):
    def start(family, *replies):
        server = serve_family(serve_fake, family.template, family.markers, special=request.param)
        server.replies = list(replies)
        return server

    return start


def ask(server, stream=False, messages=None, **fields):
    fields = {"enable_thinking": True, "max_tokens": 400, **fields}
    return complete(server, stream, messages, **fields)


def parts_of(reply):
    message = (choice := reply.choices[0]).message
    return getattr(message, "reasoning", "") or "", message.content or "", calls_of(choice)


# Each client runs a tool loop, and yields each reply's reasoning, text, calls and way of ending.


def through_chat(server, stream):
    messages = user("Hi")
    while True:
        reply = ask(server, stream, messages, tools=TOOLS)
        yield *parts_of(reply), reply.choices[0].finish_reason == "tool_calls"
        message = reply.choices[0].message
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Noon"}
        messages += [message.model_dump(warnings=False), result]


def through_responses(server, stream):
    fields = {"input": "Hi", "tools": [{"type": "function", **TIDE}]}
    while True:
        reply = respond(server, stream, reasoning={"effort": "high"}, **fields)
        thought, *_, last = reply.output
        calls = [(last.name, last.arguments)] if last.type == "function_call" else []
        assert reply.status == "completed"
        yield thought.content[0].text, reply.output_text, calls, bool(calls)
        result = {"type": "function_call_output", "call_id": last.call_id, "output": "Noon"}
        fields |= {"input": [result], "previous_response_id": reply.id}


def through_messages(server, stream):
    messages, thinking = user("Hi"), {"type": "enabled", "budget_tokens": 100}
    while True:
        reply = anthropic.create(
            server, stream, messages, tools=[anthropic.GET_TIDE], thinking=thinking
        )
        thought, text, *uses = reply.content
        calls = [(use.name, json.dumps(use.input)) for use in uses]
        yield thought.thinking, text.text, calls, reply.stop_reason == "tool_use"
        messages += anthropic.assistant([block.model_dump() for block in reply.content])
        messages += user([anthropic.tool_result(uses[0].id, "Noon")])


def through_ollama(server, stream):
    messages = user("Hi")
    while True:
        message = ollama.chat(server, stream, messages, tools=TOOLS, think=True).message
        calls = [(c.function.name, json.dumps(c.function.arguments)) for c in message.tool_calls]
        yield message.thinking, message.content, calls, bool(calls)
        messages += [message, {"role": "tool", "tool_name": "get_tide", "content": "Noon"}]


@both
def test_a_tool_loop_on_every_protocol(speaking, family, stream):
    server, said = speaking(family), family.think("Hm.") + family.preamble
    for through in (through_chat, through_responses, through_messages, through_ollama):
        loop = through(server, stream)
        server.replies = [f"{said}{family.call}Never."]
        assert next(loop) == ("Hm.", "Looking.", HULL, True), through
        first = server.last_prompt()
        server.replies = [family.think("So.") + family.answer % "At noon." + "Never."]
        assert next(loop) == ("So.", "At noon.", [], False), through
        assert server.last_prompt().startswith(first + said), through
        assert "Noon" in server.last_prompt().removeprefix(first + said)


@both
def test_a_plain_reply_and_its_count_of_reasoning(speaking, family, stream):
    server = speaking(family, family.think("Hmm.") + family.answer % "Yes." + "Never.")
    reply = ask(server, stream)
    assert (parts_of(reply), reply.choices[0].finish_reason) == (("Hmm.", "Yes.", []), "stop")
    newline = family is GEMMA_4
    assert reply.usage.completion_tokens_details.reasoning_tokens == 4 + newline


@both
@pytest.mark.parametrize(
    ("fields", "answer"),
    [
        ({"response_format": as_format(FLAG)}, '{"ok": true}'),
        ({"response_format": as_format(FLAG), "tools": TOOLS}, '{"ok": true}'),
        ({"guided_regex": "1[0-9]{2}"}, "123"),
        ({"guided_grammar": 'start: "a" "b"+'}, "abb"),
    ],
    ids=["json", "json or tools", "regex", "grammar"],
)
def test_a_constraint_holds_the_answer_and_leaves_the_reasoning_free(
    speaking, family, fields, answer
):
    thought = family.think("Not {JSON}.")
    server = speaking(family, *(thought + family.answer % text for text in ("No.", answer)))
    reply = ask(server, **fields)
    assert (parts_of(reply), reply.choices[0].finish_reason) == (
        ("Not {JSON}.", answer, []),
        "stop",
    )


@both
@pytest.mark.parametrize("budget", [0, 5])
@pytest.mark.parametrize("tools", [None, TOOLS], ids=["plain", "tools"])
def test_a_budget_ends_the_reasoning_for_good(speaking, family, budget, tools):
    kept = family.opening.removesuffix("\n") + "m" * budget + family.closing
    ending = family.call if tools else family.answer % "Yes."
    server = speaking(family, family.opening.removesuffix("\n") + "m" * 999, kept + ending)
    if family is GPT_OSS:  # It would reason again, but the analysis channel may only have a call.
        call = '<|channel|>analysis to=functions.get_tide<|message|>{"port": "Hull"}'
        server.replies[1:1] = [kept + family.think("Again."), kept + call]
    found = parts_of(ask(server, thinking_token_budget=budget, tools=tools))
    assert found == (("m" * budget, "", HULL) if tools else ("m" * budget, "Yes.", []))


@both
def test_reasoning_can_be_switched_off(speaking, family):
    server = speaking(family, (family.answer % "Yes.").removeprefix("<|channel|>final<|message|>"))
    assert parts_of(ask(server, enable_thinking=False)) == ("", "Yes.", [])
    assert parts_of(ask(server, reasoning_effort="none", enable_thinking=None))[:2] == ("", "Yes.")
    assert family.think("") in server.last_prompt()
    server.replies = [family.call]
    assert parts_of(ask(server, enable_thinking=False, tools=TOOLS)) == ("", "", HULL)


@both
@pytest.mark.parametrize("mode", ["required", {"type": "function", "function": {"name": "plan"}}])
def test_a_model_that_would_answer_must_make_a_valid_call(speaking, family, mode):
    thought = family.think("Hm.")
    server = speaking(family, thought + family.answer % "No.", thought + family.call)
    fields = {"tool_choice": mode, "parallel_tool_calls": False, "n": 4, "temperature": 50}
    for choice in ask(server, tools=[tool("plan", BOUNDED, strict=True)], **fields).choices:
        assert (choice.message.reasoning, choice.message.content) == ("Hm.", None)
        ((_, arguments),) = calls_of(choice)
        jsonschema.validate(json.loads(arguments), BOUNDED)


@both
def test_with_a_choice_of_none_the_model_sees_no_tools_and_makes_no_call(speaking, family):
    server = speaking(family, family.call)
    assert parts_of(ask(server, tools=TOOLS, tool_choice="none"))[2] == []
    assert "get_tide" not in server.last_prompt()


@both
def test_an_answer_can_be_continued(speaking, family):
    server = speaking(family, (family.answer % " noon.").rpartition("<|message|>")[2])
    messages = [*user("When?"), {"role": "assistant", "content": "At"}]
    for tools in (None, TOOLS):
        reply = ask(server, False, messages, continue_final_message=True, tools=tools)
        assert parts_of(reply) == ("", " noon.", [])


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_gemma_s_call_from_an_open_thought_is_held_to_its_schema(speaking, mode):
    calls = [f"<|tool_call>call:flag{{{key}:true}}<tool_call|><turn|>" for key in ("no", "ok")]
    starts = ["<|channel>thought\nHm.", "<|channel>thought\nHm.<channel|>"]
    server = speaking(GEMMA_4, *(start + call for start in starts for call in calls))
    found = parts_of(ask(server, tools=[tool("flag", FLAG)], tool_choice=mode))
    assert found == ("Hm.", "", [("flag", '{"ok": true}')])


def test_with_tools_gpt_oss_cannot_garble_a_header_or_call_a_tool_of_its_own(speaking):
    bad = [f"<|channel|>commentary {rest}<|message|>1<|call|>" for rest in ("??", "to=python")]
    assert parts_of(ask(speaking(GPT_OSS, *bad, GPT_OSS.call), tools=TOOLS)) == ("", "", HULL)


@both
@pytest.mark.parametrize("stop", [[], ["<|never"]], ids=["at once", "held back"])
def test_markers_that_the_model_only_quotes_make_no_call(serve_fake, family, stop):
    """It spells them out, as they were spelt in the message that it quotes."""
    tokenizer = tokenizer_with(family.markers)
    quoted = f"é{NEXT if family is GPT_OSS else ''}{family.call}."
    answer = quoted if family is GPT_OSS else f"Write {family.think('a')}."
    before, between, after = (family.think("%s") + family.answer).split("%s")
    script = [*tokenizer.encode(before), *quoted.encode(), *tokenizer.encode(between)]
    script += [*answer.encode(), *tokenizer.encode(after)]
    server = serve_fake(template=family.template, tokenizer=tokenizer, script=script, **ROOMY)
    for stream in (False, True):
        assert parts_of(ask(server, stream, tools=TOOLS, stop=stop)) == (quoted, answer, [])
    chat = ChatRequest(
        messages=user("Hi"), tools=TOOLS, chat_template_kwargs={"enable_thinking": 1}
    )
    (choice,) = prepare(server.model, chat).open_stream().result().choices
    assert (choice.reasoning, choice.content, choice.tool_calls) == (quoted, answer, ())


def test_a_trace_does_not_force_gpt_oss_to_reason(speaking):
    server = speaking(GPT_OSS, GPT_OSS.answer % "Yes.")
    assert parts_of(ask(server, trace=0)) == ("", "Yes.", [])
