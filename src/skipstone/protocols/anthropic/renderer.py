"""A reply as a message of content blocks, or as the events that build one."""

from skipstone.frontend.events import (
    CallArguments,
    CallFinished,
    CallInterrupted,
    CallStarted,
    Content,
    Finished,
    Reasoning,
    Update,
)
from skipstone.frontend.generation import Generation
from skipstone.frontend.summary import Summary
from skipstone.protocols import wire
from skipstone.protocols.anthropic.errors import error_body
from skipstone.protocols.anthropic.replies import MessageUsage, StopReason
from skipstone.protocols.anthropic.signatures import signature
from skipstone.protocols.base import Renderer
from skipstone.protocols.errors import ApiError
from skipstone.protocols.wire import Json


class MessageRenderer(Renderer):
    def __init__(self, generation: Generation, reply_id: str, *, omit_thinking: bool) -> None:
        self._max_tokens = generation.options.params.max_tokens or 0
        self._omit_thinking = omit_thinking
        self._open: Json | None = None  # The block that is being written.
        self._pieces: list[str] = []  # Its text so far.
        self._index = -1  # Of the latest block in the stream.
        self._call_was_cut = False
        self._content: list[Json] = []  # The finished blocks.
        self._message: Json = {
            "id": reply_id,
            "type": "message",
            "role": "assistant",
            "model": generation.model.name,
            "content": self._content,
            "stop_reason": None,
            "stop_sequence": None,
            # What the cache holds is known only later, so `message_delta` corrects this.
            "usage": _usage(len(generation.prompts[0].token_ids), 0, 0),
            **({"warnings": generation.warnings} if generation.warnings else {}),
        }

    def heartbeat(self) -> bytes:
        return wire.named_event({"type": "ping"})

    def start_stream(self) -> bytes:
        return wire.named_event({"type": "message_start", "message": self._message})

    def stream(self, update: Update) -> bytes:
        return b"".join(map(wire.named_event, self._apply(update)))

    def fail_stream(self, error: ApiError) -> bytes:
        return wire.named_event(error_body(error))

    def collect(self, update: Update) -> None:
        self._apply(update)

    def reply(self) -> Json:
        return self._message

    def _apply(self, update: Update) -> list[Json]:
        """Add an update to the message, and give the events that describe the change."""
        changes: list[Json] = []
        for event in update.events:
            match event:
                case Content():
                    changes += self._add_text("text", event.text)
                case Reasoning():
                    changes += self._add_text("thinking", event.text)
                case CallStarted():
                    call = {"type": "tool_use", "id": event.id, "name": event.name, "input": {}}
                    changes += self._start_block(call)
                case CallArguments():
                    changes.append(self._delta("input_json_delta", partial_json=event.text))
                case CallFinished():
                    changes += self._stop_block()
                    self._content[-1]["input"] = event.call.arguments
                case CallInterrupted():
                    changes += self._stop_block()
                    self._content.pop()  # A stream cannot take it back, but a whole reply can.
                    self._call_was_cut = True
                case Finished():
                    assert update.summary, "a message has one choice"
                    changes += self._finish(event, update.summary)
        return changes

    def _add_text(self, kind: str, text: str) -> list[Json]:
        changes = []
        if self._open is None or self._open["type"] != kind:
            unsigned = {"signature": ""} if kind == "thinking" else {}
            changes = self._start_block({"type": kind, kind: "", **unsigned})
        self._pieces.append(text)
        if kind == "text" or not self._omit_thinking:
            changes.append(self._delta(f"{kind}_delta", **{kind: text}))
        return changes

    def _start_block(self, block: Json) -> list[Json]:
        changes = self._stop_block()
        self._open, self._pieces = dict(block), []
        self._index += 1
        start = {"type": "content_block_start", "index": self._index, "content_block": block}
        return [*changes, start]

    def _stop_block(self) -> list[Json]:
        block, self._open = self._open, None
        if block is None:
            return []
        changes, text = [], "".join(self._pieces)
        if block["type"] == "text":
            block["text"] = text
        elif block["type"] == "thinking":
            block["thinking"] = "" if self._omit_thinking else text
            block["signature"] = signature(text, omitted=self._omit_thinking)
            changes.append(self._delta("signature_delta", signature=block["signature"]))
        self._content.append(block)
        return [*changes, {"type": "content_block_stop", "index": self._index}]

    def _delta(self, kind: str, **fields: str) -> Json:
        delta = {"type": kind, **fields}
        return {"type": "content_block_delta", "index": self._index, "delta": delta}

    def _finish(self, end: Finished, summary: Summary) -> list[Json]:
        changes = self._stop_block()
        if self._index < 0:  # Clients read `content[0]` without looking.
            changes = self._start_block({"type": "text", "text": ""}) + self._stop_block()
        elif not self._content:  # Its only block was a cut call, which a stream has sent.
            self._content.append({"type": "text", "text": ""})
        reason = self._stop_reason(end, summary)
        sequence = end.stop_reason if reason == "stop_sequence" else None
        ending = {"stop_reason": reason, "stop_sequence": sequence}
        usage = _usage(summary.prompt_tokens, summary.cached_tokens, summary.completion_tokens)
        usage["output_tokens_details"] = {"thinking_tokens": summary.reasoning_tokens}
        self._message.update(ending, usage=usage)
        delta = {"type": "message_delta", "delta": ending, "usage": usage}
        return [*changes, delta, {"type": "message_stop"}]

    def _stop_reason(self, end: Finished, summary: Summary) -> StopReason:
        if end.reason == "length":
            limited = summary.completion_tokens >= self._max_tokens
            return "max_tokens" if limited else "model_context_window_exceeded"
        # After "tool_use", a client runs every call that it has, even half of one.
        if end.reason == "tool_calls" and not self._call_was_cut:
            return "tool_use"
        if isinstance(end.stop_reason, str):
            return "stop_sequence"
        return "max_tokens" if self._call_was_cut else "end_turn"


def _usage(prompt_tokens: int, cached_tokens: int, output_tokens: int) -> MessageUsage:
    """Clients add the three input counts to get the prompt's length."""
    return {
        "input_tokens": prompt_tokens - cached_tokens,
        "cache_read_input_tokens": cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": output_tokens,
    }
