"""A request's `messages`, as the messages of a chat. The frontend checks their contents."""

from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any

from skipstone.chat.images.parts import listed_images
from skipstone.errors import RequestError
from skipstone.protocols.wire import Json

MESSAGE_FIELDS = (
    "role", "content", "thinking", "images", "tool_calls", "tool_name", "name", "tool_call_id"
)  # fmt: skip


def as_messages(messages: Sequence[Any]) -> list[tuple[str, Json]]:
    """Each message, paired with the request's field that it came from."""
    found: list[tuple[str, Json]] = []
    calls = _Calls([], 0)
    after_thinking = False
    for index, given in enumerate(messages):
        where = f"messages[{index}]"
        if not (isinstance(given, dict) and isinstance(given.get("role"), str)):
            raise RequestError(f"`{where}` must be an object with a `role` and a `content`.", where)
        role = given["role"].lower()
        message = {"role": role, "content": with_images(given.get("content"), given.get("images"))}
        if role == "thinking":  # Continue sends reasoning as a message ahead of the answer.
            message = {"role": "assistant", "content": "", "reasoning": given.get("content")}
        elif role == "assistant":
            earlier = found.pop()[1]["reasoning"] if after_thinking else None
            calls = _Calls(given.get("tool_calls"), index)
            message |= {"reasoning": given.get("thinking") or earlier, "tool_calls": calls.with_ids}
        elif role == "tool":
            name = given.get("tool_name") or given.get("name") or None
            message |= {"name": name, "tool_call_id": calls.answer(given.get("tool_call_id"), name)}
        after_thinking = role == "thinking"
        found.append((where, message))
    return found


def with_images(content: object, images: object, path: str = ".images") -> object:
    content = "" if content is None else content
    if not images:
        return content
    parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
    return [*parts, *listed_images(images, path)]


class _Calls:
    """One turn's calls. Most clients send no ids, and say only which tool a result came from."""

    def __init__(self, calls: object, index: int) -> None:
        self.with_ids = calls
        self._unanswered: set[str] = set()
        self._ids: dict[str | None, deque[str]] = defaultdict(deque)  # By name; all under None.
        if isinstance(calls, list):
            self.with_ids = [self._add(call, f"call_{index}_{at}") for at, call in enumerate(calls)]

    def answer(self, id_: object, name: object) -> object:
        """The id of a result's call: the one that it gives, or else its tool's next call."""
        if isinstance(id_, str) and id_ in self._unanswered:
            self._unanswered.remove(id_)
            return id_
        waiting = self._ids[name if isinstance(name, str) else None]
        while waiting:
            if (first := waiting.popleft()) in self._unanswered:
                self._unanswered.remove(first)
                return first
        return id_

    def _add(self, call: object, default_id: str) -> object:
        match call:
            case {"function": {"name": str(name)} as function}:
                assert isinstance(call, dict)
                id_ = str(call.get("id") or default_id)
                self._unanswered.add(id_)
                self._ids[name].append(id_)
                self._ids[None].append(id_)
                return {"id": id_, "type": "function", "function": function}
        return call
