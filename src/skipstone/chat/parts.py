"""A message's `content`, in any vendor's types of part, read as text, calls and results."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from skipstone.chat.images.parts import MovedPart, image_source
from skipstone.chat.images.tags import ImageTags
from skipstone.chat.losses import Losses, quoted
from skipstone.chat.tools import check_json
from skipstone.images.sources import is_image_object

Part: TypeAlias = Mapping[str, Any]

# Anthropic's names, the Responses API's and the Vercel AI SDK's.
_CALL_TYPES = ("tool_use", "function_call", "tool-call")
RESULT_TYPES = ("tool_result", "function_call_output", "tool-result")
_THINKING_TYPES = ("thinking", "reasoning")

# By a word of the part's type, as in "image_url" and "input_image".
_MEDIA = ("image", "audio", "video", "file", "document")


@dataclass
class Content:
    """A message's parts, sorted by what they become."""

    first_images: list[str] = field(default_factory=list)  # Tags that go before the texts.
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Part] = field(default_factory=list)
    results: list[dict[str, Any]] = field(default_factory=list)  # As `tool` messages.


def read_content(
    content: object, role: str, where: str, losses: Losses, tags: ImageTags | None
) -> Content:
    """An image becomes one of `tags`. A model that reads no images has none."""
    read = Content()
    for place, part in _parts(content, where):
        if tags and (image := image_source(part, place, untyped=role == "user")):
            leads = isinstance(part, MovedPart) and part.leads
            (read.first_images if leads else read.texts).append(tags.add(image))
        elif not isinstance(part, Mapping):
            read.texts.append(_text_of_part(part, place, losses, tags))
        elif part.get("type") in RESULT_TYPES:
            read.results.append(_result(part, place, losses, tags))
        elif role != "assistant":
            read.texts.append(_text_of_part(part, place, losses, tags))
        elif part.get("type") in _CALL_TYPES:
            read.calls.append(part)
        elif part.get("type") in _THINKING_TYPES:
            read.thoughts.append(_text_of_part(part, place, losses, None))
        elif part.get("type") == "redacted_thinking":
            losses.add("Encrypted reasoning cannot be read, so it was left out.", place)
        else:
            read.texts.append(_text_of_part(part, place, losses, tags))
    return read


def flatten(content: object, where: str, losses: Losses, tags: ImageTags | None = None) -> str:
    """All the parts as text, for a place that can hold nothing else."""
    texts = (_text_of_part(part, place, losses, tags) for place, part in _parts(content, where))
    return (tags or "\n").join(texts)


def as_text(value: object, where: str) -> str:
    """Text as it is, and other data as its JSON."""
    if value is None or isinstance(value, str):
        return value or ""
    check_json(value, where)
    return json.dumps(value, ensure_ascii=False)


def first_of(fields: Part, *keys: str) -> Any:
    """The value of a field that vendors spell differently, or None."""
    return next((fields[key] for key in keys if fields.get(key) is not None), None)


def _parts(content: object, where: str) -> list[tuple[str, object]]:
    if isinstance(content, list | tuple):
        return [(f"{where}[{at}]", part) for at, part in enumerate(content) if part is not None]
    return [] if content is None else [(where, content)]


def _result(part: Part, where: str, losses: Losses, tags: ImageTags | None) -> dict[str, Any]:
    text = flatten(first_of(part, "content", "output", "result"), f"{where}.content", losses, tags)
    return {
        "role": "tool",
        "content": f"Error: {text}" if part.get("is_error") else text,
        "tool_call_id": as_text(first_of(part, "tool_use_id", "call_id", "toolCallId"), where),
    }


def _text_of_part(part: object, where: str, losses: Losses, tags: ImageTags | None) -> str:
    if tags and (image := image_source(part, where)):
        return tags.add(image)
    if is_image_object(part):
        part = {"type": "image"}
    if not isinstance(part, Mapping):
        return as_text(part, where)
    kind = part.get("type")
    if not isinstance(kind, str):  # Text without its type, or a tool's own data.
        return text if isinstance(text := part.get("text"), str) else as_text(part, where)
    if kind in _CALL_TYPES:
        return as_text(part, where)
    if (body := _readable_body(part, kind)) is not None:
        title = part.get("title")
        text = flatten(body, where, losses, tags)
        return f"{title}\n{text}" if title and isinstance(title, str) else text
    if kind.endswith("text") or kind in _THINKING_TYPES:
        return ""
    losses.add(
        f"This model reads only text{' and images' if tags else ''}, so a placeholder stands for a "
        f"part of the type {quoted(kind)}.",
        where,
    )
    noun = next((word for word in _MEDIA if word in kind), kind[:40])
    file = part.get("file")
    name = first_of(file if isinstance(file, Mapping) else part, "filename", "title")
    return f"[{noun} omitted: {name[:200]}]" if isinstance(name, str) else f"[{noun} omitted]"


def _readable_body(part: Part, kind: str) -> object:
    """Where a part keeps its text or its inner parts. None if it has neither."""
    if kind == "json":
        return as_text(first_of(part, "json", "value"), "messages")
    if kind in ("refusal", "thinking") and part.get(kind) is not None:
        return part[kind]
    if kind in (*RESULT_TYPES, "search_result", "reasoning", "content") or kind.endswith("text"):
        return first_of(part, "text", "content", "output", "result", "summary", "value")
    if isinstance(source := part.get("source"), Mapping):  # Anthropic's documents.
        return source.get("data" if source.get("type") == "text" else "content")
    if isinstance(resource := part.get("resource"), Mapping):  # MCP's embedded files.
        return resource.get("text")
    return text if isinstance(text := part.get("text"), str) else None
