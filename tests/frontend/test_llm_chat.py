"""`LLM.chat` with tools and reasoning, against what the server gives for the same request."""

import asyncio
import gc
import json
import logging
import weakref

import pytest

from skipstone import LLM, RequestError, ToolCall
from tests.frontend.test_tool_choice import SET, tool
from tests.protocols.openai.test_tools import THINKER, TOOLS, TWO_CALLS
from tests.server.fakes import fake_model, says
from tests.server.harness import CHAT, user

OPTIONS = {"max_model_len": 2048, "template": THINKER, "script": says(f"Hm.</think>So{TWO_CALLS}")}


@pytest.fixture
def llm(monkeypatch):
    monkeypatch.setattr("skipstone.llm.load_model", lambda *_, **__: fake_model(**OPTIONS)[0])
    with LLM("fake", task="generate", progress=False) as llm:
        yield llm


@pytest.mark.parametrize(
    "fields",
    [{}, {"parallel_tool_calls": False}, {"tool_choice": "none"}, {"thinking_token_budget": 3}],
)
def test_every_form_of_chat_parses_the_reply_as_the_server_does(llm, serve_fake, fields):
    fields = {"tools": TOOLS, "temperature": 0, "max_tokens": 300, **fields}
    reply = serve_fake(**OPTIONS).http.post(CHAT, json={"messages": user("Hi"), **fields}).json()
    message = reply["choices"][0]["message"]
    functions = [call["function"] for call in message.get("tool_calls", ())]
    calls = [
        ToolCall(id="", name=f["name"], arguments=json.loads(f["arguments"])) for f in functions
    ]
    results = [
        llm.chat(user("Hi"), **fields),
        llm.chat([user("Yo"), user("Hi")], **fields)[1],
        asyncio.run(llm.achat(user("Hi"), **fields)),
        llm.stream_chat(user("Hi"), **fields).result(),
    ]
    for (choice,) in (result.choices for result in results):
        assert (choice.content, choice.reasoning) == (message["content"], message["reasoning"])
        assert list(choice.tool_calls) == calls
        assert "</think>" in choice.text


def test_a_choices_message_continues_the_conversation(llm):
    (choice,) = llm.chat(user("Hi"), tools=TOOLS).choices
    assert (choice.reasoning, choice.content, len(choice.tool_calls)) == ("Hm.", "So", 2)
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": f"Result {index}"}
        for index, call in enumerate(choice.tool_calls)
    ]
    second = llm.chat([*user("Hi"), choice.message, *results], tools=TOOLS, max_tokens=1)
    prompt = llm.detokenize(second.prompt_token_ids)
    for index, call in enumerate(choice.tool_calls):
        assert f"The result of {call.name} is:\nResult {index}" in prompt


def test_a_plain_prompt_is_not_parsed(llm):
    (choice,) = llm.generate("Hi").choices
    assert (choice.content, choice.reasoning, choice.tool_calls) == (None, "", ())


def test_a_keyword_that_cannot_be_enforced_is_logged_or_refused(llm, caplog):
    with caplog.at_level(logging.WARNING, "skipstone"):
        llm.chat(user("Hi"), tools=[tool("pick", SET)], max_tokens=1)
    assert "uniqueItems" in caplog.text
    with pytest.raises(RequestError, match="uniqueItems"):
        llm.chat(user("Hi"), tools=[tool("pick", SET, strict=True)])


def test_tools_among_the_templates_variables_are_shown_and_not_enforced(llm):
    shown = llm.chat(user("Hi"), chat_template_kwargs={"tools": [tool("pick", SET)]})
    assert "pick" in llm.detokenize(shown.prompt_token_ids)
    assert shown.text == f"Hm.</think>So{TWO_CALLS}"
    enforced = llm.chat(user("Hi"), tools=[tool("pick", SET)], max_tokens=300)
    assert enforced.prompt_token_ids == shown.prompt_token_ids
    assert enforced.text != shown.text


def test_tool_choice_applies_to_tools_among_the_templates_variables(llm):
    given = {"tools": None, "chat_template_kwargs": {"tools": [tool("pick", SET)]}}
    assert "pick" in llm.detokenize(llm.chat(user("Hi"), **given).prompt_token_ids)
    assert llm.chat(user("Hi"), tool_choice="required", **given).text != f"Hm.</think>So{TWO_CALLS}"
    given["chat_template_kwargs"] = {"tools": [tool("pick", SET, strict=True)]}
    with pytest.raises(RequestError, match="uniqueItems"):
        llm.chat(user("Hi"), tool_choice="required", **given)


def test_a_finished_stream_does_not_keep_its_model_loaded(monkeypatch):
    monkeypatch.setattr("skipstone.llm.load_model", lambda *_, **__: fake_model(**OPTIONS)[0])
    llm = LLM("fake", task="generate", progress=False)
    stream, model = llm.stream_chat(user("Hi")), weakref.ref(llm._model)
    result = stream.result()
    del llm
    gc.collect()
    assert model() is None
    assert stream.result() == result
