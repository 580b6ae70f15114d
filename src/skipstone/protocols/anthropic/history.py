"""A request's `system` and `messages`, as the messages of a chat.

A block that is not understood here passes as a content part, for the frontend to replace or refuse.
"""

from collections.abc import Callable, Iterable
from typing import Any

from skipstone.chat.images.parts import with_places
from skipstone.errors import RequestError
from skipstone.protocols.anthropic.signatures import omitted_thinking
from skipstone.protocols.anthropic.volatile import clean_system_text, clean_user_text
from skipstone.protocols.unread import unread_field_warnings
from skipstone.protocols.wire import Json

_MESSAGE_FIELDS = ("role", "content", "clear_at", "type", "id")
_FAILED = "The call failed:"  # Templates have no field for `is_error`.


class History:
    def __init__(self, system: str | list[Any] | None, messages: list[Any]) -> None:
        self.messages: list[Json] = []
        self.field_names: dict[str, str] = {}  # The request's field that each message came from.
        self.warnings: list[str] = []
        self.tool_changes: list[Json] = []  # `tool_addition` and `tool_removal` blocks, in order.
        self.effort: str | None = None  # The latest that a system message sets.

        for index, message in enumerate(messages):
            if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
                where = f"messages[{index}]"
                raise RequestError(f"`{where}` must be an object with a `role`.", where)
        last_user = max((at for at, m in enumerate(messages) if m["role"] == "user"), default=-1)
        self._add_system(with_places(_blocks(system, "system"), ""), "system")
        for index, message in enumerate(messages):
            self._add_message(message, f"messages[{index}]", before_user=index < last_user)

        self.warnings += unread_field_warnings(messages, _MESSAGE_FIELDS)

        # A last message of the assistant's is a prefill: the reply goes on from its text.
        self.prefilled = False
        if messages and messages[-1]["role"] == "assistant":
            last = self.messages[-1]
            self.prefilled = bool(last["content"]) and "tool_calls" not in last
            if not last["content"] and last.keys() == {"role", "content"}:
                self.messages.pop()

    def _add_message(self, message: Json, where: str, *, before_user: bool) -> None:
        role = message["role"]
        if role == "user" and "content" not in message:  # Most likely a misspelt key.
            raise RequestError(f"`{where}` needs a `content`.", where)
        blocks = with_places(_blocks(message.get("content"), f"{where}.content"), ".content")
        if role == "assistant":
            self._add_assistant(blocks, where)
        elif role != "system":
            self._add_user(role, blocks, where)
        elif not (before_user and message.get("clear_at") == "next_user_message"):
            match message.get("output_config"):
                case {"effort": str(effort)}:
                    self.effort = effort
            self._add_system(blocks, where)

    def _add_system(self, blocks: list[Any], where: str) -> None:
        rest = []
        for block in blocks:
            match block:
                case {"type": "tool_addition" | "tool_removal"}:
                    self.tool_changes.append(block)
                case _:
                    rest.append(block)
        if parts := _parts(rest, clean_system_text):
            self._append({"role": "system", "content": parts}, where)

    def _add_user(self, role: str, blocks: list[Any], where: str) -> None:
        """Each result becomes a message, ahead of the user's own words."""
        rest = []
        for block in blocks:
            match block:
                case {"type": "tool_result"}:
                    self._append(_result(block, where), where)
                case _:
                    rest.append(block)
        if (parts := _parts(rest, clean_user_text)) or len(rest) == len(blocks):
            self._append({"role": role, "content": parts}, where)

    def _add_assistant(self, blocks: list[Any], where: str) -> None:
        """Consecutive messages of the assistant's are one turn."""
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self._append({"role": "assistant", "content": []}, where)
        turn, rest, thoughts = self.messages[-1], [], []
        for block in blocks:
            match block:
                case {"type": "tool_use"}:
                    function = {"name": block.get("name"), "arguments": block.get("input")}
                    call = {"id": block.get("id"), "type": "function", "function": function}
                    turn.setdefault("tool_calls", []).append(call)
                case {"type": "thinking", "thinking": str(text)} if text:
                    thoughts.append(text)
                case {"type": "thinking" | "redacted_thinking"}:
                    if carried := omitted_thinking(block.get("signature")):
                        thoughts.append(carried)
                    elif not self.warnings:
                        self.warnings.append(
                            f"Thinking that another server encrypted, first in `{where}`, was "
                            "left out."
                        )
                case _:
                    rest.append(block)
        turn["content"] += _parts(rest, str)
        if thoughts:
            turn["reasoning"] = "\n\n".join(filter(None, [turn.get("reasoning"), *thoughts]))

    def _append(self, message: Json, where: str) -> None:
        self.field_names[f"messages[{len(self.messages)}]"] = where
        self.messages.append(message)


def _blocks(content: object, where: str) -> list[Any]:
    if isinstance(content, list):
        return content
    if isinstance(content, str):
        return [_text(content)]
    if isinstance(content, dict):
        return [content]
    if content is None:
        return []
    raise RequestError(f"`{where}` must be text, or a list of content blocks.", where)


def _result(block: Json, where: str) -> Json:
    parts = _parts(_blocks(block.get("content"), f"{where}.content"), clean_user_text)
    if block.get("is_error"):
        parts.insert(0, _text(_FAILED))
    return {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": parts}


def _parts(blocks: Iterable[Any], clean: Callable[[str], str]) -> list[Any]:
    """Blocks that hold text in some other form become text parts. Empty ones are dropped."""
    parts: list[Any] = []
    for block in blocks:
        match block:
            case {"type": "text", "text": str(text)}:
                parts += _texts(clean(text))
            case {"type": "compaction"}:
                parts += _texts(block.get("content"))
            case {"type": "tool_reference", "tool_name": str(name)}:
                parts += _texts(f"The tool {name} is available.")
            case {"type": "search_result", "content": list(content)}:
                parts += _texts(block.get("title"), block.get("source")) + _parts(content, str)
            case {"type": "document", "source": {"type": "text", "data": str() as content}} | {
                "type": "document",
                "source": {"content": str() | list() as content},
            }:
                parts += _texts(block.get("title"), block.get("context"))
                parts += _parts(_blocks(content, "source"), str)
            case _:
                parts.append(block)
    return parts


def _texts(*values: object) -> list[Json]:
    return [_text(value) for value in values if value and isinstance(value, str)]


def _text(text: str) -> Json:
    return {"type": "text", "text": text}
