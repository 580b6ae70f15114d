"""Messages as clients send them, reduced to the plain form that every template expects."""

from collections.abc import Mapping, Sequence
from typing import Any

from skipstone.chat.template import ChatTemplate
from skipstone.errors import RequestError


def normalize_messages(messages: object, template: ChatTemplate) -> list[dict[str, Any]]:
    """Copies of the messages, each with a role, text for content, and no null field."""
    if not isinstance(messages, Sequence) or isinstance(messages, str | bytes):
        raise RequestError(
            '`messages` must be a list, such as [{"role": "user", "content": "Hello"}].', "messages"
        )
    if not messages:
        raise RequestError("`messages` is empty. Send at least one message.", "messages")
    return [
        _normalize(message, f"messages[{index}]", template)
        for index, message in enumerate(messages)
    ]


def _normalize(message: object, where: str, template: ChatTemplate) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise RequestError(f"`{where}` must be an object with a `role` and a `content`.", where)
    plain = {key: value for key, value in message.items() if value is not None}

    role = plain.get("role")
    if not isinstance(role, str) or not role:
        raise RequestError(
            f'`{where}` needs a `role`, such as "system", "user" or "assistant".', f"{where}.role"
        )
    if role == "developer" and not template.mentions("developer"):
        plain["role"] = "system"  # OpenAI's newer name for the same thing.

    if "content" not in message and role != "assistant":  # Most likely a misspelt key.
        raise RequestError(f"`{where}` needs a `content`.", f"{where}.content")
    plain["content"] = _text_of(plain.get("content", ""), f"{where}.content")

    # Templates test for the key, so an empty list must go.
    if not plain.get("tool_calls"):
        plain.pop("tool_calls", None)
    elif not template.mentions("tool_calls"):
        raise RequestError(
            f"`{where}` has `tool_calls`, which this model's chat template would drop. "
            "Describe the calls in `content` instead.",
            f"{where}.tool_calls",
        )
    if "reasoning" in plain:  # vLLM's name; templates read the other.
        plain.setdefault("reasoning_content", plain["reasoning"])
    return plain


def _text_of(content: object, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise RequestError(f"`{where}` must be text, a list of text parts, or null.", where)
    return "\n".join(_text_of_part(part, f"{where}[{index}]") for index, part in enumerate(content))


def _text_of_part(part: object, where: str) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type") if isinstance(part, Mapping) else None
    if isinstance(kind, str) and kind != "text":
        raise RequestError(
            f"`{where}` has the type {kind[:40]!r}, but this model reads only text. "
            'Send parts of the type "text".',
            where,
        )
    if not isinstance(part, Mapping) or not isinstance(text := part.get("text"), str):
        raise RequestError(f'`{where}` must look like {{"type": "text", "text": "Hello"}}.', where)
    return text
