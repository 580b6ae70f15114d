"""What gpt-oss's and Gemma 4's templates cannot say, or say wrongly, and is written in for them.

These functions run after users' text is shielded, so every marker that they find in a prompt is
the template's own.
"""

import re
from collections.abc import Callable
from typing import Any, TypeAlias

from skipstone.chat.formats.base import to_json
from skipstone.chat.formats.gemma_calls import Gemma4
from skipstone.chat.formats.harmony import END, MESSAGE, NEXT_MESSAGE, PREAMBLE, START
from skipstone.chat.history import Message, Tools

Render: TypeAlias = Callable[[list[Message], Tools], str]

HARMONY_EFFORTS = ("low", "medium", "high")

_DEVELOPER = f"{START}developer{MESSAGE}"
_BEFORE_HARMONY_CALL = re.compile(r"(?=<\|start\|>assistant(?:<\|channel\|>\w+)? to=)")
_BEFORE_GEMMA_CALL = re.compile(f"(?={re.escape(Gemma4.opening)})")


def render_harmony(render: Render, turns: list[Message], tools: Tools) -> str:
    """The template reads reasoning from `thinking`, refuses it beside a call's text, and drops any
    developer's message but the first."""
    adapted, begun = [], False
    for turn in turns:
        instructs = turn["role"] in ("system", "developer")
        if instructs and begun:  # It passes through as a user's message, with a second header.
            turn = {"role": "user", "content": _DEVELOPER + turn["content"]}
        begun |= not instructs
        turn = {key: value for key, value in turn.items() if key != "thinking"}
        adapted.append(turn | {"thinking": turn["reasoning"]} if turn.get("reasoning") else turn)
    text = _with_text_before_calls(
        lambda stripped: render(stripped, [_printable(tool) for tool in tools]),
        adapted,
        _BEFORE_HARMONY_CALL,
        lambda said: f"{NEXT_MESSAGE}{PREAMBLE}{said}{END}",
    )
    return text.replace(f"{START}user{MESSAGE}{_DEVELOPER}", _DEVELOPER)


def render_gemma(render: Render, turns: list[Message], tools: Tools) -> str:
    """The template moves a call's text to after its result, then ends the turn and opens no other.

    The model wrote that text before the call, and so does this.
    """
    return _with_text_before_calls(
        lambda stripped: render(stripped, tools), turns, _BEFORE_GEMMA_CALL, str.strip
    )


def _with_text_before_calls(
    render: Callable[[list[Message]], str],
    turns: list[Message],
    before_call: re.Pattern[str],
    write: Callable[[str], str],
) -> str:
    """Render calls without their messages' text, and then put that before them."""
    texts = [
        write(turn["content"]) if at == 0 and turn["content"].strip() else ""
        for turn in turns
        for at, _ in enumerate(turn.get("tool_calls", ()))
    ]
    if not any(texts):
        return render(turns)
    stripped = [turn | {"content": ""} if "tool_calls" in turn else turn for turn in turns]
    opening, *calls = before_call.split(render(stripped))
    if len(calls) != len(texts):  # A template of a fine-tuner's own, which may know better.
        return render(turns)
    return opening + "".join(text + call for text, call in zip(texts, calls, strict=True))


def _printable(tool: dict[str, Any]) -> dict[str, Any]:
    """gpt-oss's template fails on a tool with no description, and on some defaults but strings."""
    function = {"description": "", **tool["function"]}
    listed = function.get("parameters", {}).get("properties")
    if isinstance(listed, dict):
        properties = {name: _with_text_default(schema) for name, schema in listed.items()}
        function["parameters"] = function["parameters"] | {"properties": properties}
    return tool | {"function": function}


def _with_text_default(schema: Any) -> Any:
    if not isinstance(schema, dict) or isinstance(schema.get("default", ""), str):
        return schema
    printed_bare = schema.get("enum") or schema.get("oneOf")
    return schema | {"default": to_json(schema["default"])} if printed_bare else schema
