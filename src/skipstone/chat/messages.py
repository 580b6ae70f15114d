"""Messages as clients send them, reduced to the plain form that every template expects."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from skipstone.chat.cursor import MalformedError, parse_json
from skipstone.chat.tools import check_json
from skipstone.errors import RequestError

# The types of part that hold text, each with the key that holds it.
_TEXT_KEYS = {
    **dict.fromkeys(
        ("text", "input_text", "output_text", "reasoning_text", "summary_text"), "text"
    ),
    "refusal": "refusal",
}
_CALL = '{"id": "call_1", "type": "function", "function": {"name": "get_tide", "arguments": "{}"}}'


def normalize_messages(messages: object, *, developer: bool) -> list[dict[str, Any]]:
    """Copies of the messages, each with a role, text for content, and no null field.

    `developer` says whether the template knows that role.
    """
    if not isinstance(messages, Sequence) or isinstance(messages, str | bytes):
        raise RequestError(
            '`messages` must be a list, such as [{"role": "user", "content": "Hello"}].', "messages"
        )
    if not messages:
        raise RequestError("`messages` is empty. Send at least one message.", "messages")
    turns = [
        _normalize(message, f"messages[{index}]", developer)
        for index, message in enumerate(messages)
    ]
    _link_results(turns)
    return turns


def _normalize(message: object, where: str, developer: bool) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise RequestError(f"`{where}` must be an object with a `role` and a `content`.", where)
    plain = {key: value for key, value in message.items() if value is not None}

    role = plain.get("role")
    if not isinstance(role, str) or not role:
        raise RequestError(
            f'`{where}` needs a `role`, such as "system", "user" or "assistant".', f"{where}.role"
        )
    if role == "developer" and not developer:
        plain["role"] = "system"  # OpenAI's newer name for the same thing.

    if "content" not in message and role != "assistant":  # Most likely a misspelt key.
        raise RequestError(f"`{where}` needs a `content`.", f"{where}.content")
    plain["content"] = text_of(plain.get("content", ""), f"{where}.content")

    # Templates test for the key, so an empty list must go.
    if not plain.get("tool_calls"):
        plain.pop("tool_calls", None)
    elif role == "assistant" and isinstance(calls := plain["tool_calls"], list | tuple):
        plain["tool_calls"] = [_call(c, f"{where}.tool_calls[{at}]") for at, c in enumerate(calls)]
    else:
        raise RequestError(
            f"The `tool_calls` of `{where}` must be a list, in a message of the assistant's.",
            f"{where}.tool_calls",
        )
    if "function_call" in plain:
        raise RequestError(
            f"`{where}` has the obsolete `function_call`. Send it in `tool_calls`.",
            f"{where}.function_call",
        )
    for key in ("reasoning_content", "reasoning", "tool_call_id", "name"):
        if not isinstance(plain.get(key, ""), str):
            raise RequestError(f"`{where}.{key}` must be text.", f"{where}.{key}")
    # Clients and templates each know one name or the other.
    if reasoning := plain.get("reasoning_content") or plain.get("reasoning"):
        plain.update(reasoning_content=reasoning, reasoning=reasoning)
    return plain


def _call(call: object, where: str) -> dict[str, Any]:
    """Templates expect the arguments as an object, though they travel as its JSON."""
    if not (
        isinstance(call, Mapping)
        and isinstance(function := call.get("function"), Mapping)
        and isinstance(name := function.get("name"), str)
        and isinstance(id_ := call.get("id") or "", str)
    ):
        raise RequestError(f"`{where}` must look like {_CALL}.", where)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(MalformedError):
            arguments = parse_json(arguments.strip() or "{}")
    if not isinstance(arguments, Mapping | None):
        raise RequestError(
            f"The `arguments` of `{where}` must be the JSON of an object, as the model gave them.",
            f"{where}.function.arguments",
        )
    check_json(arguments, where)
    return {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments or {}}}


def _link_results(turns: list[dict[str, Any]]) -> None:
    """Give each call an id, and each result its call's id and name: some templates need them."""
    unanswered: dict[str, str] = {}
    for index, turn in enumerate(turns):
        if "tool_calls" in turn:
            for at, call in enumerate(turn["tool_calls"]):
                call["id"] = call["id"] or f"call_{index}_{at}"
            unanswered = {call["id"]: call["function"]["name"] for call in turn["tool_calls"]}
        elif turn["role"] == "tool":
            id_ = turn["tool_call_id"] = turn.get("tool_call_id") or next(iter(unanswered), "")
            if id_ in unanswered:
                turn.setdefault("name", unanswered.pop(id_))


def text_of(content: object, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise RequestError(f"`{where}` must be text, or a list of text parts.", where)
    return "\n".join(_text_of_part(part, f"{where}[{index}]") for index, part in enumerate(content))


def _text_of_part(part: object, where: str) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type") if isinstance(part, Mapping) else None
    if isinstance(kind, str) and kind not in _TEXT_KEYS:
        raise RequestError(
            f"`{where}` has the type {kind[:40]!r}, but this model reads only text. "
            'Send parts of the type "text".',
            where,
        )
    key = _TEXT_KEYS[kind] if isinstance(kind, str) else "text"
    if not isinstance(part, Mapping) or not isinstance(text := part.get(key), str):
        raise RequestError(f'`{where}` must look like {{"type": "text", "text": "Hello"}}.', where)
    return text
