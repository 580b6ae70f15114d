"""Messages as clients send them, reduced to OpenAI's plain form. No template is consulted yet."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from skipstone.chat.cursor import MalformedError, parse_json
from skipstone.chat.history import Message, join_texts
from skipstone.chat.images.parts import listed_images
from skipstone.chat.images.tags import ImageTags
from skipstone.chat.losses import Losses, quoted
from skipstone.chat.parts import as_text, first_of, flatten, read_content
from skipstone.chat.tools import check_json
from skipstone.errors import RequestError

# The fields that a message without `content` may have. Any other is likely its misspelling.
_BESIDE_CONTENT = {"role", "name", "tool_call_id", "tool_calls", "function_call", "cache_control"}
# Templates walk arguments recursively, so deeper ones would exhaust Python's stack.
_MAX_ARGUMENT_DEPTH = 100
_SURROGATE = re.compile("[\ud800-\udfff]")


def normalize_messages(
    messages: object, losses: Losses, tags: ImageTags | None = None
) -> list[Message]:
    """Copies of the messages, each with a role, text for content, and no null field.

    Only an assistant's has `tool_calls`, each with an id, a name and an object of arguments.
    Images are added to `tags`. Without those, each becomes a placeholder.
    """
    if not isinstance(messages, Sequence) or isinstance(messages, str | bytes):
        raise RequestError(
            '`messages` must be a list, such as [{"role": "user", "content": "Hello"}].', "messages"
        )
    if not messages:
        raise RequestError("`messages` is empty. Send at least one message.", "messages")
    return [
        _with_valid_unicode(turn, f"messages[{index}]", losses)
        for index, message in enumerate(messages)
        for turn in _normalize(message, index, losses, tags)
    ]


def _normalize(
    message: object, index: int, losses: Losses, tags: ImageTags | None
) -> list[Message]:
    """The message, and a `tool` message for each result among its parts."""
    where = f"messages[{index}]"
    plain = _checked_fields(message, where)
    if plain["role"] == "function":  # The older name.
        plain["role"] = "tool"
    role = plain["role"]
    content = read_content(plain.get("content"), role, f"{where}.content", losses, tags)

    # Ollama's field, which its clients also send to other routes.
    images = listed_images(plain.pop("images", None), ".images")
    if tags:
        beside = read_content(images, role, f"{where}.images", losses, tags)
        content.first_images += beside.first_images
    elif images:
        losses.add("This model reads only text, so a message's `images` were left out.", where)

    # Templates test for the key, so an empty list must go.
    listed = plain.pop("tool_calls", None) or []
    calls = [*content.calls, *(listed if isinstance(listed, list | tuple) else [listed])]
    if legacy := plain.pop("function_call", None):
        calls.append(legacy)
    if calls and role == "assistant":
        plain["tool_calls"] = _calls(calls, index, losses)
    elif calls:
        losses.add("Only the assistant makes tool calls, so another role's became text.", where)
        content.texts.append(as_text(calls, f"{where}.tool_calls"))

    text = (tags or "\n").join([*content.first_images, *content.texts])
    plain["content"] = text or as_text(plain.get("refusal") or "", where)
    for key in plain.keys() & {"reasoning_content", "reasoning", "tool_call_id", "name"}:
        plain[key] = flatten(plain[key], f"{where}.{key}", losses)
    # Clients and templates each know one of these names.
    given = plain.get("reasoning_content") or plain.get("reasoning") or ""
    if role == "assistant" and not given and isinstance(plain.get("thinking"), str):
        given = plain["thinking"]
    if reasoning := join_texts(*dict.fromkeys([given, *content.thoughts])):
        plain.update(reasoning_content=reasoning, reasoning=reasoning)

    if not (plain["content"] or reasoning or calls or content.results):
        _report_unread(plain, where, losses)
    if not content.results:
        return [plain]
    for result in content.results:
        result["tool_call_id"] = result["tool_call_id"] or plain.get("tool_call_id", "")
    rest = [plain] if plain["content"] or reasoning or "tool_calls" in plain else []
    return rest + content.results if role == "assistant" else content.results + rest


def _report_unread(message: Message, where: str, losses: Losses) -> None:
    """In a message that says nothing else, an unknown field is likely its misspelt `content`."""
    for key, value in message.items():
        if key not in _BESIDE_CONTENT and value and isinstance(value, str | list):
            losses.add(
                f"A message has no `content`, so the model may not see its {quoted(str(key))}.",
                where,
            )


def _checked_fields(message: object, where: str) -> Message:
    if not isinstance(message, Mapping):
        raise RequestError(f"`{where}` must be an object with a `role` and a `content`.", where)
    plain = {key: value for key, value in message.items() if value is not None}
    role = plain.get("role")
    if not isinstance(role, str) or not role:
        raise RequestError(
            f'`{where}` needs a `role`, such as "system", "user" or "assistant".', f"{where}.role"
        )
    unknown = plain.keys() - _BESIDE_CONTENT - {"images"}
    if "content" not in message and role != "assistant" and unknown:
        raise RequestError(f"`{where}` needs a `content`.", f"{where}.content")
    return plain


def _calls(given: list[object], index: int, losses: Losses) -> list[Message]:
    calls: list[Message] = []
    for at, item in enumerate(given):
        where = f"messages[{index}].tool_calls[{at}]"
        call = item if isinstance(item, Mapping) else {"arguments": item}
        inner = first_of(call, "function", "custom")
        function = inner if isinstance(inner, Mapping) else call
        name = first_of(function, "name", "toolName") if not isinstance(inner, str) else inner
        if name is None:
            losses.add('A tool call has no name, so the model sees it as "unknown".', where)
        if call.get("type") == "custom" and "input" in function:
            # The model knows a custom tool as a function of one string.
            arguments = {"input": as_text(function["input"], where)}
        else:
            arguments = _arguments(first_of(function, "arguments", "input", "args"), where, losses)
        id_ = as_text(first_of(call, "call_id", "toolCallId", "id"), where) or f"call_{index}_{at}"
        plain = {"name": "unknown" if name is None else as_text(name, where)}
        calls.append({"id": id_, "type": "function", "function": plain | {"arguments": arguments}})
    # LangChain sends each of Anthropic's calls twice: as a part, and in `tool_calls`.
    in_parts = {
        call["id"]: call
        for call, item in zip(calls, given, strict=True)
        if isinstance(item, Mapping) and item.get("type") == "tool_use"
    }
    return [c for c in calls if (part := in_parts.get(c["id"])) is c or part != c]


def _arguments(given: object, where: str, losses: Losses) -> dict[str, Any]:
    """Templates expect the arguments as an object, though they travel as its JSON."""
    value = given or None
    try:
        for _ in range(2):  # Some clients encode the JSON twice.
            if isinstance(value, str):
                value = parse_json(value.strip() or "{}")
    except MalformedError:
        pass
    if value is None:
        return {}
    if isinstance(value, Mapping) and not _is_too_deep(value):
        check_json(value, where)
        return {str(key): item for key, item in value.items()}
    losses.add(
        "A tool call's `arguments` are not the JSON of an object, so the model sees their text as "
        "the argument `invalid_json`.",
        where,
    )
    return {"invalid_json": as_text(given, where)}


def _is_too_deep(arguments: Mapping[str, Any]) -> bool:
    level: list[Any] = [arguments]
    for _ in range(_MAX_ARGUMENT_DEPTH):
        items = (item for v in level for item in (v.values() if isinstance(v, Mapping) else v))
        # By identity, or a Python caller's circular value could double the list at each level.
        level = list({id(i): i for i in items if isinstance(i, Mapping | list | tuple)}.values())
        if not level:
            return False
    return True


def _with_valid_unicode(value: Any, where: str, losses: Losses) -> Any:
    """Cutting a text inside an emoji leaves half a surrogate pair, which no tokenizer takes."""
    if isinstance(value, str):
        if value.isascii() or not _SURROGATE.search(value):
            return value
        losses.add("Half of a surrogate pair was replaced by U+FFFD.", where)
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, Mapping):
        return dict(_with_valid_unicode(list(value.items()), where, losses))
    if isinstance(value, list | tuple):
        return [_with_valid_unicode(item, where, losses) for item in value]
    return value
