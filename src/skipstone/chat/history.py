"""Rewrites of tools, calls and results, for templates that cannot take them in OpenAI's form."""

import hashlib
import re
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, TypeAlias

from skipstone.chat.formats.base import Call, CallFormat, to_json

Message: TypeAlias = dict[str, Any]
Tools: TypeAlias = Sequence[dict[str, Any]]

# The wording matters to small models. If this mentions results, they invent one. They copy a result
# that is in tags, and repeat the call if no instruction follows its result.
_INSTRUCTIONS = """\
You have these functions:
<tools>
{tools}
</tools>

When a function can answer the user, call it. \
Write each call in this form, with the user's values as the arguments:
{example}"""
_AFTER_RESULTS = "If that is enough, answer my question in plain words."


def with_definitions(
    messages: list[Message], tools: Tools, call_format: CallFormat, *, system: bool
) -> list[Message]:
    """Describe the tools in the system message; in the first message, if it may not have one."""
    text = _INSTRUCTIONS.format(
        tools="\n".join(to_json(tool["function"]) for tool in tools),
        example=call_format.write(Call("function_name", {"parameter_name": "value"})),
    )
    first, *rest = messages
    if first["role"] in ("system", "developer"):
        return [first | {"content": join_texts(first["content"], text)}, *rest]
    if system:
        return [{"role": "system", "content": text}, *messages]
    return [first | {"content": join_texts(text, first["content"])}, *rest]


def as_text_turns(messages: list[Message], call_format: CallFormat) -> list[Message]:
    """Calls as the assistant's text, and results as the user's, in turns that still alternate."""
    turns: list[Message] = []
    results: list[str] = []  # Those that the next user's turn will hold.
    for message, following in zip_longest(messages, messages[1:]):
        if message["role"] == "tool":
            results.append(result_text(message.get("name"), message["content"]))
            if following is not None and following["role"] in ("tool", "user"):
                continue
            message = {"role": "user", "content": _AFTER_RESULTS}
        elif "tool_calls" in message:
            calls = [call_format.write(Call(**call["function"])) for call in message["tool_calls"]]
            message = _without_calls(message) | {
                "content": join_texts(message["content"], *calls, gap="\n")
            }
        if results:
            message = {"role": "user", "content": "\n\n".join([*results, message["content"]])}
            results = []
        turns.append(message)
    return turns


def result_text(name: str | None, content: str) -> str:
    return f"The result of {name or 'the call'} is:\n{content}"


def as_glm4_turns(messages: list[Message], tools: Tools) -> list[Message]:
    """GLM-4 has a turn for each call, with the name as `metadata`, and tools in a message."""
    turns: list[Message] = [{"role": "system", "content": "", "tools": tools}] if tools else []
    for message in with_one_call_a_turn(messages):
        if message["role"] == "tool":
            turns.append({"role": "observation", "content": message["content"]})
        elif "tool_calls" in message:
            turns += [_without_calls(message)] if message["content"] else []
            name, arguments = Call(**message["tool_calls"][0]["function"])
            turns.append({"role": "assistant", "metadata": name, "content": to_json(arguments)})
        else:
            turns.append(message)
    return turns


def with_one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Each further call of a turn gets its own, after the result of the call before it."""
    turns: list[Message] = []
    waiting: list[Message] = []  # Reversed.
    for message in messages:
        if message["role"] != "tool":
            turns += reversed(waiting)
            first, *rest = message.get("tool_calls", [None])
            turns.append(message | {"tool_calls": [first]} if rest else message)
            waiting = [{"role": "assistant", "content": "", "tool_calls": [c]} for c in rest[::-1]]
            continue
        if waiting and turns[-1]["role"] == "tool":
            turns.append(waiting.pop())
        turns.append(message)
    return turns + waiting[::-1]


def with_short_ids(messages: list[Message]) -> list[Message]:
    """Mistral's templates refuse any call id but nine letters or digits."""

    def short(id_: str) -> str:
        fits = re.fullmatch(r"[A-Za-z0-9]{9}", id_)
        return id_ if fits else hashlib.sha256(ascii(id_).encode()).hexdigest()[:9]

    turns = [dict(message) for message in messages]
    for turn in turns:
        if "tool_calls" in turn:
            turn["tool_calls"] = [call | {"id": short(call["id"])} for call in turn["tool_calls"]]
        if turn["role"] == "tool":
            turn["tool_call_id"] = short(turn["tool_call_id"])
    return turns


def as_parts(messages: list[Message]) -> list[Message]:
    """A message with an image has parts already."""
    return [
        m | {"content": [{"type": "text", "text": text}]}
        if isinstance(text := m["content"], str)
        else m
        for m in messages
    ]


def _without_calls(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != "tool_calls"}


def join_texts(*texts: str, gap: str = "\n\n") -> str:
    return gap.join(text for text in texts if text)
