"""A reply as lines of JSON, or as the one object that sums them."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import TypeAlias

from skipstone.frontend.events import (
    CallFinished,
    CallInterrupted,
    Content,
    Finished,
    Reasoning,
    Update,
)
from skipstone.frontend.generation import Generation
from skipstone.frontend.summary import Summary
from skipstone.protocols import wire
from skipstone.protocols.base import Renderer
from skipstone.protocols.errors import ApiError
from skipstone.protocols.ollama.errors import error_body
from skipstone.protocols.openai.replies import ChatLogprob
from skipstone.protocols.openai.tokens import chat_logprobs
from skipstone.protocols.wire import Json

NDJSON = "application/x-ndjson"

_UNFINISHED_CALL = "The model did not finish a tool call, which was left out."


@dataclass
class Output:
    """What one line says."""

    content: list[str] = field(default_factory=list)
    thinking: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    logprobs: list[ChatLogprob] = field(default_factory=list)


# The fields in which one route gives the text and the calls.
Shape: TypeAlias = Callable[[Output], Json]


def chat_shape(output: Output) -> Json:
    extras = _present(thinking="".join(output.thinking), tool_calls=output.calls)
    return {"message": {"role": "assistant", "content": "".join(output.content), **extras}}


def generate_shape(output: Output) -> Json:
    return {"response": "".join(output.content), **_present(thinking="".join(output.thinking))}


def line(model: str, shape: Shape, output: Output, **ending: object) -> Json:
    """The last line of a reply is the one with an `ending`."""
    head = {"model": model, "created_at": timestamp(time.time())}
    return (
        head | shape(output) | _present(logprobs=output.logprobs) | {"done": bool(ending)} | ending
    )


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


class LineRenderer(Renderer):
    media_type = NDJSON

    def __init__(self, generation: Generation, model: str, shape: Shape) -> None:
        self._generation = generation
        self._model = model
        self._shape = shape
        self._output = Output()  # What has not been sent yet.
        self._calls = 0
        self._warnings = list(generation.warnings)
        self._ending: Json = {}

    def heartbeat(self) -> bytes:
        """A line with no text. Ollama's own client fails on a blank line."""
        return wire.json_line(line(self._model, self._shape, Output()))

    def stream(self, update: Update) -> bytes:
        self.collect(update)
        output, self._output, lines = self._output, Output(), []
        if output.content or output.thinking or output.calls or output.logprobs:
            lines.append(line(self._model, self._shape, output))
        if self._ending:  # On a line of its own, as some clients read no text from the last.
            lines.append(self.reply())
        return b"".join(map(wire.json_line, lines))

    def fail_stream(self, error: ApiError) -> bytes:
        return wire.json_line(error_body(error))

    def collect(self, update: Update) -> None:
        """Arguments are objects here, so a call goes out only once it is whole."""
        output = self._output
        if entries := update.delta.logprobs:
            output.logprobs += chat_logprobs(self._generation.model.tokenizer, entries)["content"]
        for event in update.events:
            match event:
                case Content():
                    output.content.append(event.text)
                case Reasoning():
                    output.thinking.append(event.text)
                case CallFinished(call):
                    function = {
                        "index": self._calls,
                        "name": call.name,
                        "arguments": call.arguments,
                    }
                    output.calls.append({"id": call.id, "function": function})
                    self._calls += 1
                case CallInterrupted() if _UNFINISHED_CALL not in self._warnings:
                    self._warnings.append(_UNFINISHED_CALL)
                case Finished():
                    assert update.summary, "a reply has one choice"
                    self._ending = {
                        "done_reason": "length" if event.reason == "length" else "stop",
                        **_statistics(update.summary, self._generation.setup_s),
                        **_present(warnings=self._warnings),
                    }

    def reply(self) -> Json:
        return line(self._model, self._shape, self._output, **self._ending)


def _statistics(summary: Summary, setup_s: float) -> Json:
    def nanoseconds(seconds: float) -> int:
        return max(1, round(seconds * 1e9))  # Clients divide by these.

    return {
        "total_duration": nanoseconds(summary.ttft_s + summary.decode_s),
        "load_duration": nanoseconds(setup_s),
        "prompt_eval_count": summary.prompt_tokens,
        "prompt_eval_cached_count": summary.cached_tokens,
        "prompt_eval_duration": nanoseconds(summary.prefill_s),
        "eval_count": summary.completion_tokens,
        "eval_duration": nanoseconds(summary.decode_s),
    }


def _present(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value}
