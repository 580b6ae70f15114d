"""The output items of the Responses API, and the events that build them."""

from typing import NamedTuple
from uuid import uuid4

from skipstone.frontend.events import Content, Reasoning
from skipstone.protocols.openai.replies import ChatLogprob
from skipstone.protocols.wire import Json


class _OpenText(NamedTuple):
    kind: str  # The type of its one part.
    pieces: list[str]
    logprobs: list[ChatLogprob]


class OutputItems:
    """Each method returns the events for its change. An item is replaced, never mutated."""

    def __init__(self) -> None:
        self.items: list[Json] = []
        self._open: _OpenText | None = None
        self._arguments: list[str] = []  # The pieces so far, of the call that is open.

    def add_text(self, part: Reasoning | Content, logprobs: list[ChatLogprob]) -> list[Json]:
        kind = "output_text" if isinstance(part, Content) else "reasoning_text"
        events = []
        if (text := self._open) is None or text.kind != kind:
            events = self.close_text()
            text = self._open = _OpenText(kind, [], [])
            if kind == "output_text":
                events.append(self._begin("message", "msg", role="assistant", content=[]))
            else:
                events.append(self._begin("reasoning", "rs", summary=[], content=[]))
            events.append(self._text_event("content_part.added", part=_part(text)))
        text.pieces.append(part.text)
        text.logprobs.extend(logprobs)
        scores = {"logprobs": logprobs} if kind == "output_text" else {}
        return [*events, self._text_event(f"{kind}.delta", delta=part.text, **scores)]

    def start_call(self, call_id: str, name: str) -> list[Json]:
        events, self._arguments = self.close_text(), []
        return [
            *events,
            self._begin("function_call", "fc", call_id=call_id, name=name, arguments=""),
        ]

    def add_arguments(self, text: str) -> list[Json]:
        self._arguments.append(text)
        return [self._item_event("function_call_arguments.delta", delta=text)]

    def finish_call(self) -> list[Json]:
        name, arguments = self.items[-1]["name"], "".join(self._arguments)
        return [
            self._item_event("function_call_arguments.done", name=name, arguments=arguments),
            self._end(status="completed", arguments=arguments),
        ]

    def close_text(self, status: str = "completed") -> list[Json]:
        """End the text that is being written, if there is one."""
        text, self._open = self._open, None
        if text is None:
            return []
        part = _part(text)
        done = {key: part[key] for key in ("text", "logprobs") if key in part}
        return [
            self._text_event(f"{text.kind}.done", **done),
            self._text_event("content_part.done", part=part),
            self._end(status=status, content=[part]),
        ]

    def _begin(self, kind: str, prefix: str, **fields: object) -> Json:
        item = {"id": f"{prefix}_{uuid4().hex}", "type": kind, "status": "in_progress", **fields}
        self.items.append(item)
        return self._event("output_item.added", item=item)

    def _end(self, **fields: object) -> Json:
        self.items[-1] = self.items[-1] | fields
        return self._event("output_item.done", item=self.items[-1])

    def _text_event(self, name: str, **fields: object) -> Json:
        return self._item_event(name, content_index=0, **fields)

    def _item_event(self, name: str, /, **fields: object) -> Json:
        return self._event(name, item_id=self.items[-1]["id"], **fields)

    def _event(self, name: str, /, **fields: object) -> Json:
        return {"type": f"response.{name}", "output_index": len(self.items) - 1, **fields}


def _part(text: _OpenText) -> Json:
    part: Json = {"type": text.kind, "text": "".join(text.pieces)}
    if text.kind == "output_text":
        part.update(annotations=[], logprobs=list(text.logprobs))
    return part
