"""The output items of the Responses API, and the events that build them."""

from collections.abc import Mapping
from typing import NamedTuple
from uuid import uuid4

from skipstone.chat.tools import whole_input
from skipstone.frontend.events import Content, Reasoning
from skipstone.protocols.openai.replies import ChatLogprob
from skipstone.protocols.openai.responses import encrypted_content
from skipstone.protocols.openai.responses.custom_input import InputDecoder
from skipstone.protocols.openai.responses.tools import ARGUMENT_FIELDS, Tool
from skipstone.protocols.wire import Json


class _OpenText(NamedTuple):
    kind: str  # The type of its one part.
    pieces: list[str]
    logprobs: list[ChatLogprob]


class _OpenCall(NamedTuple):
    id: str
    item_type: str
    pieces: list[str]  # Of a function's arguments, or of a custom tool's input.
    decoder: InputDecoder


class OutputItems:
    """Each method returns the events for its change. An item is replaced, never mutated."""

    def __init__(self, tools: Mapping[str, Tool], *, summarize: bool, encrypt: bool) -> None:
        """`tools` are by the model's names for them. The flags say what reasoning items get."""
        self.items: list[Json] = []
        self.has_cut_input = False  # Whether a custom tool's call was interrupted.
        self._tools = tools
        self._summarize = summarize
        self._encrypt = encrypt
        self._text: _OpenText | None = None
        self._call: _OpenCall | None = None

    def add_text(self, part: Reasoning | Content, logprobs: list[ChatLogprob]) -> list[Json]:
        kind = "output_text" if isinstance(part, Content) else "reasoning_text"
        events = []
        if (text := self._text) is None or text.kind != kind:
            events = self.close()
            text = self._text = _OpenText(kind, [], [])
            events += self._open_text(text)
        text.pieces.append(part.text)
        text.logprobs.extend(logprobs)
        scores = {"logprobs": logprobs} if kind == "output_text" else {}
        events.append(self._text_event(f"{kind}.delta", delta=part.text, **scores))
        if self._has_summary(text):
            events.append(self._summary_event("text.delta", delta=part.text))
        return events

    def start_call(self, call_id: str, name: str) -> list[Json]:
        events, tool = self.close(), self._tools.get(name) or Tool("", None, name=name)
        self._call = _OpenCall(call_id, tool.item_type, [], InputDecoder())
        fields: Json = {"call_id": call_id, "name": tool.name}
        if tool.namespace:
            fields["namespace"] = tool.namespace
        if tool.item_type == "function_call":
            events.append(self._begin("function_call", "fc", **fields, arguments=""))
        elif tool.item_type == "custom_tool_call":
            events.append(self._begin("custom_tool_call", "ctc", **fields, input=""))
        return events  # Any other item holds an object, and so waits until that is whole.

    def add_arguments(self, text: str) -> list[Json]:
        call = self._call
        assert call
        if call.item_type == "function_call":
            call.pieces.append(text)
            return [self._item_event("function_call_arguments.delta", delta=text)]
        if call.item_type == "custom_tool_call":
            return self._add_input(call, call.decoder.push(text))
        return []

    def finish_call(self, arguments: Mapping[str, object]) -> list[Json]:
        call, self._call = self._call, None
        assert call
        sent = "".join(call.pieces)
        if call.item_type == "function_call":
            name = self.items[-1]["name"]
            return [
                self._item_event("function_call_arguments.done", name=name, arguments=sent),
                self._end(status="completed", arguments=sent),
            ]
        if call.item_type == "custom_tool_call":
            text = whole_input(arguments)
            return [
                *self._add_input(call, text[len(sent) :]),
                self._item_event("custom_tool_call_input.done", input=text),
                self._end(status="completed", input=text),
            ]
        fields: Json = {"call_id": call.id, ARGUMENT_FIELDS[call.item_type]: arguments}
        if call.item_type == "tool_search_call":
            fields["execution"] = "client"
        return [self._begin(call.item_type, "tc", **fields), self._end(status="completed")]

    def close(self, status: str = "completed") -> list[Json]:
        """End what is being written: a text with this status, and a call as incomplete."""
        text, call, self._text, self._call = self._text, self._call, None, None
        if text:
            return self._close_text(text, status)
        if call and call.item_type == "function_call":
            return [self._end(status="incomplete", arguments="".join(call.pieces))]
        if call and call.item_type == "custom_tool_call":
            # Clients run the call that `output_item.done` holds. Cut JSON fails to parse, but
            # half of a script might run, so that event is not sent.
            self._end(status="incomplete", input="".join(call.pieces))
            self.has_cut_input = True
        return []

    def _add_input(self, call: _OpenCall, text: str) -> list[Json]:
        call.pieces.append(text)
        return [self._item_event("custom_tool_call_input.delta", delta=text)] if text else []

    def _open_text(self, text: _OpenText) -> list[Json]:
        if text.kind == "output_text":
            events = [self._begin("message", "msg", role="assistant", content=[])]
        else:
            events = [self._begin("reasoning", "rs", summary=[], content=[])]
        events.append(self._text_event("content_part.added", part=_part(text)))
        if self._has_summary(text):
            events.append(self._summary_event("part.added", part=_summary("")))
        return events

    def _close_text(self, text: _OpenText, status: str) -> list[Json]:
        part = _part(text)
        done = {key: part[key] for key in ("text", "logprobs") if key in part}
        events = [
            self._text_event(f"{text.kind}.done", **done),
            self._text_event("content_part.done", part=part),
        ]
        fields: Json = {"status": status, "content": [part]}
        if self._has_summary(text):
            fields["summary"] = [summary := _summary(part["text"])]
            events.append(self._summary_event("text.done", text=part["text"]))
            events.append(self._summary_event("part.done", part=summary))
        if self._encrypt and text.kind == "reasoning_text":
            fields["encrypted_content"] = encrypted_content.encode(part["text"])
        return [*events, self._end(**fields)]

    def _has_summary(self, text: _OpenText) -> bool:
        """The summary is the reasoning itself: many clients show their user nothing else."""
        return self._summarize and text.kind == "reasoning_text"

    def _begin(self, kind: str, prefix: str, **fields: object) -> Json:
        item = {"id": f"{prefix}_{uuid4().hex}", "type": kind, "status": "in_progress", **fields}
        self.items.append(item)
        return self._event("output_item.added", item=item)

    def _end(self, **fields: object) -> Json:
        self.items[-1] = self.items[-1] | fields
        return self._event("output_item.done", item=self.items[-1])

    def _summary_event(self, name: str, **fields: object) -> Json:
        return self._item_event(f"reasoning_summary_{name}", summary_index=0, **fields)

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


def _summary(text: str) -> Json:
    return {"type": "summary_text", "text": text}
