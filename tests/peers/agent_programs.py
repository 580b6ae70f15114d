"""Tool loops in agent frameworks. Run as `agent_programs.py FRAMEWORK URL`, in its environment.

Each loop asks two questions in one conversation. The model is too small to choose well, so the
first step of each turn names the tool, and the model supplies the arguments and the answer.
"""

import asyncio
import json
import sys
from typing import Literal

from pydantic import BaseModel, Field

FRAMEWORK, URL = sys.argv[1:]
MODEL = "any-name"
QUESTIONS = ["When is high tide at Hull?", "When is high tide at Dover?"]
SETTINGS = {"temperature": 0, "max_tokens": 80}
asked = []


def get_tide(port: Literal["Hull", "Dover"]) -> str:
    """The time of high tide at a port."""
    asked.append(port)
    return f"High tide at {port} is at {'06:10' if port == 'Hull' else '17:45'}."


def check(answers):
    print(asked, answers, file=sys.stderr)
    assert list(dict.fromkeys(asked)) == ["Hull", "Dover"]
    assert "06:10" in answers[0]
    assert "17:45" in answers[1]
    asked.clear()


async def run_openai_agents(stream):
    import agents
    from openai import AsyncOpenAI

    agents.set_tracing_disabled(True)
    client = AsyncOpenAI(base_url=f"{URL}/v1", api_key="none")
    for api, stored in [
        (agents.OpenAIChatCompletionsModel, False),
        (agents.OpenAIResponsesModel, False),
        (agents.OpenAIResponsesModel, True),
    ]:
        agent = agents.Agent(
            name="Harbour master",
            model=api(MODEL, client),
            tools=[agents.function_tool(get_tide)],
            model_settings=agents.ModelSettings(**SETTINGS, tool_choice="get_tide"),
        )
        history, options, answers = [], {}, []
        for question in QUESTIONS:
            history.append({"role": "user", "content": question})
            if stream:
                result = agents.Runner.run_streamed(agent, history, **options)
                assert [event async for event in result.stream_events()]
            else:
                result = await agents.Runner.run(agent, history, **options)
            answers.append(result.final_output)
            history = [] if stored else result.to_input_list()
            options = {"previous_response_id": result.last_response_id} if stored else {}
        check(answers)


async def run_pydantic_ai(stream):
    from pydantic_ai import Agent
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    def settings(context):
        choice = ["get_tide"] if context.run_step == 1 else "auto"
        # With Anthropic's newer versions, pydantic-ai leaves `temperature` out.
        headers = {"anthropic-version": "2023-06-01"}
        return SETTINGS | {"tool_choice": choice, "extra_headers": headers}

    openai = OpenAIProvider(base_url=f"{URL}/v1", api_key="none")
    for model in (
        OpenAIChatModel(MODEL, provider=openai),
        OpenAIResponsesModel(MODEL, provider=openai),
        AnthropicModel(MODEL, provider=AnthropicProvider(base_url=URL, api_key="none")),
    ):
        agent = Agent(model, tools=[get_tide], model_settings=settings)
        history, answers = [], []
        for question in QUESTIONS:
            if stream:
                async with agent.run_stream(question, message_history=history) as result:
                    answers.append(await result.get_output())
            else:
                result = await agent.run(question, message_history=history)
                answers.append(result.output)
            history = result.all_messages()
        check(answers)


class TideQuery(BaseModel):
    """A question about the tide."""

    port: Literal["Hull", "Dover"]
    days: set[int] = Field(default_factory=set, max_length=2)


async def run_instructor(stream):
    """Its loop is one call a turn, which it validates and hands to the program."""
    import anthropic
    import instructor
    import openai

    for client in (
        instructor.from_openai(openai.OpenAI(base_url=f"{URL}/v1", api_key="none")),
        instructor.from_anthropic(anthropic.Anthropic(base_url=URL, api_key="none")),
    ):
        messages, answers = [], []
        for question in QUESTIONS:
            messages.append({"role": "user", "content": question})
            request = {"model": MODEL, "messages": messages, "response_model": TideQuery}
            request |= {"max_tokens": 80, "extra_body": {"temperature": 0}}
            if stream:
                # Streamed, it validates parsed values, and strict pydantic takes no list for a set.
                *_, query = client.create_partial(**request, strict=False)
            else:
                query = client.create(**request)
            answers.append(get_tide(query.port))
            messages.append({"role": "assistant", "content": answers[-1]})
        check(answers)


async def run_litellm(stream):
    import litellm

    function = {"name": "get_tide", "description": get_tide.__doc__}
    port = {"type": "string", "enum": ["Hull", "Dover"]}
    schema = {"type": "object", "properties": {"port": port}, "required": ["port"]}
    tools = [{"type": "function", "function": function | {"parameters": schema}}]

    def complete(route, messages, **fields):
        reply = litellm.completion(**route, **SETTINGS, messages=messages, stream=stream, **fields)
        reply = litellm.stream_chunk_builder(list(reply)) if stream else reply
        return reply.choices[0].message

    for provider, base in (
        ("hosted_vllm", f"{URL}/v1"),
        ("openai", f"{URL}/v1"),
        ("anthropic", URL),
    ):
        route = {"model": f"{provider}/{MODEL}", "api_base": base, "api_key": "none"}
        messages, answers = [], []
        for question in QUESTIONS:
            messages.append({"role": "user", "content": question})
            choice = {"type": "function", "function": {"name": "get_tide"}}
            messages.append(complete(route, messages, tools=tools, tool_choice=choice))
            for call in messages[-1].tool_calls:
                result = get_tide(**json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
            messages.append(complete(route, messages, tools=tools))
            answers.append(messages[-1].content)
        check(answers)

        try:
            complete(route, [{"role": "user", "content": "word " * 10_000}])
        except litellm.ContextWindowExceededError:
            continue
        raise AssertionError("a prompt over the context was accepted")


async def main():
    for stream in (False, True):
        await globals()[f"run_{FRAMEWORK}"](stream)
    print("passed")


asyncio.run(main())
