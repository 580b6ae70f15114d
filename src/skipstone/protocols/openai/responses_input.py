"""The input items and tools of the Responses API, as the messages and tools of a chat."""

from typing import Any

from skipstone.chat.messages import text_of
from skipstone.errors import RequestError
from skipstone.protocols.wire import Json

_FUNCTION_KEYS = ("name", "description", "parameters", "strict")


def as_tools(tools: list[Any] | None) -> list[Any]:
    """Nest each function as chat does. Any other tool passes, for the frontend to refuse."""
    return [
        {"type": "function", "function": {key: tool.get(key) for key in _FUNCTION_KEYS}}
        if isinstance(tool, dict) and tool.get("type") == "function" and "function" not in tool
        else tool
        for tool in tools or ()
    ]


def as_messages(instructions: str | None, items: str | list[Any]) -> list[tuple[str, Json]]:
    """Each message, paired with the request's field that it came from."""
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    found = [("instructions", {"role": "system", "content": instructions})] if instructions else []
    for index, item in enumerate(items):
        message = _message(item, where := f"input[{index}]")
        if not (found and _merge(found[-1][1], message, opening=len(found) == 1)):
            found.append((where, message))
    return found


def _message(item: object, where: str) -> Json:
    if not isinstance(item, dict):
        raise RequestError(f"`{where}` must be an object with a `role` and a `content`.", where)
    match item.get("type") or "message":
        case "message":
            content = text_of(item.get("content"), f"{where}.content")
            return {"role": item.get("role"), "content": content}
        case "reasoning":
            parts = item.get("content") or item.get("summary") or ""
            return {"role": "assistant", "content": "", "reasoning": text_of(parts, where)}
        case "function_call":
            if not isinstance(item.get("name"), str):
                raise RequestError(f"`{where}` needs the `name` of the function.", where)
            function = {"name": item["name"], "arguments": item.get("arguments")}
            call = {"id": item.get("call_id"), "function": function}
            return {"role": "assistant", "content": "", "tool_calls": [call]}
        case "function_call_output":
            output = text_of(item.get("output"), f"{where}.output")
            return {"role": "tool", "tool_call_id": item.get("call_id"), "content": output}
        case kind:
            raise RequestError(
                f"`{where}` has the type {str(kind)[:40]!r}. This server stores nothing and runs "
                'no tools, so send "message", "reasoning", "function_call" and '
                '"function_call_output" items.',
                where,
            )


def _merge(last: Json, message: Json, *, opening: bool) -> bool:
    """Join the items of one assistant turn; and leading system messages, as templates take one."""
    system = all(turn["role"] in ("system", "developer") for turn in (last, message))
    one_reply = last["role"] == message["role"] == "assistant" and "reasoning" not in message
    if not (one_reply or (system and opening)):
        return False
    last["content"] = "\n\n".join(filter(None, (last["content"], message["content"])))
    if "tool_calls" in message:
        last.setdefault("tool_calls", []).extend(message["tool_calls"])
    return True
