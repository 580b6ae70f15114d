"""Builds the response object. A stream's events are the changes that it makes to it."""

import time
from collections.abc import Callable
from itertools import count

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
from skipstone.protocols.base import Renderer
from skipstone.protocols.errors import ApiError
from skipstone.protocols.openai import tokens
from skipstone.protocols.openai.errors import error_details
from skipstone.protocols.openai.replies import ChatLogprob
from skipstone.protocols.openai.responses.output import OutputItems
from skipstone.protocols.openai.usage import statistics
from skipstone.protocols.wire import Json

_NOT_STORED = (
    "This response was not stored, as it and its history are larger than the server's whole "
    "store. To go on, send the conversation in `input`."
)


class ResponsesRenderer(Renderer):
    def __init__(
        self,
        generation: Generation,
        response_id: str,
        settings: Json,
        output: OutputItems,
        *,
        include_reasoning: bool,
        save: Callable[[Json], bool] | None,
    ) -> None:
        """The response repeats `settings`. `save` stores it, and says whether there was room."""
        self._model = generation.model
        self._include_reasoning = include_reasoning
        self._output = output
        self._save = save
        self._sequence_numbers = count()
        self._logprobs: list[ChatLogprob] = []  # Of tokens whose text has not come out yet.
        self._response: Json = {
            "id": response_id,
            "object": "response",
            "created_at": int(time.time()),
            "model": generation.model.name,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": output.items,
            "usage": None,
            **settings,
            **({"warnings": generation.warnings} if generation.warnings else {}),
        }

    def heartbeat(self) -> bytes:
        """An event, as Codex's idle timer does not count comments. None may follow the last."""
        if self._response["status"] != "in_progress":
            return super().heartbeat()
        return self._encode([self._snapshot("in_progress")])

    def start_stream(self) -> bytes:
        return self._encode([self._snapshot("created"), self._snapshot("in_progress")])

    def stream(self, update: Update) -> bytes:
        return self._encode(self._apply(update))

    def fail_stream(self, error: ApiError) -> bytes:
        closing, details = self._output.close("incomplete"), error_details(error)
        failure = {"code": "server_error", "message": str(error)}
        self._response.update(status="failed", error=failure, store=False)
        # The API's own event is flat, but the `openai` package raises only on the nested form.
        notice = {**details, "type": "error", "error": details}
        return self._encode([*closing, notice, self._snapshot("failed")])

    def collect(self, update: Update) -> None:
        self._apply(update)

    def reply(self) -> Json:
        return self._response

    def _apply(self, update: Update) -> list[Json]:
        tokenizer, output, changes = self._model.tokenizer, self._output, []
        if update.delta.logprobs:
            self._logprobs += tokens.chat_logprobs(tokenizer, update.delta.logprobs)["content"]
        for name, entries in tokens.annotations(tokenizer, update.delta).items():
            self._response.setdefault(name, []).extend(entries)
        for event in update.events:
            match event:
                case Content():
                    changes += output.add_text(event, self._logprobs)
                case Reasoning() if self._include_reasoning:
                    changes += output.add_text(event, self._logprobs)
                case CallStarted():
                    changes += output.start_call(event.id, event.name)
                case CallArguments():
                    changes += output.add_arguments(event.text)
                case CallFinished():
                    changes += output.finish_call(event.call.arguments)
                case CallInterrupted():
                    changes += output.close()
                case Finished():
                    assert update.summary, "a response has one choice"
                    changes += self._finish(update.summary, truncated=event.reason == "length")
            self._logprobs = []
        return changes

    def _finish(self, summary: Summary, *, truncated: bool) -> list[Json]:
        output, response = self._output, self._response
        changes = [] if output.items else output.add_text(Content(""), [])
        changes += output.close("incomplete" if truncated else "completed")
        status = "incomplete" if truncated or output.has_cut_input else "completed"
        cached = {"cached_tokens": summary.cached_tokens, "cache_write_tokens": 0}
        response.update(
            status=status,
            completed_at=int(time.time()) if status == "completed" else None,
            incomplete_details={"reason": "max_output_tokens"} if truncated else None,
            usage={
                "input_tokens": summary.prompt_tokens,
                "input_tokens_details": cached,
                "output_tokens": summary.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": summary.reasoning_tokens},
                "total_tokens": summary.prompt_tokens + summary.completion_tokens,
            },
            **statistics(summary, self._model),
        )
        # Before the last event, on which a client may send its next request.
        if self._save and not self._save(response):
            response.update(store=False, warnings=[*response.get("warnings", ()), _NOT_STORED])
        return [*changes, self._snapshot(status)]

    def _snapshot(self, name: str) -> Json:
        return {"type": f"response.{name}", "response": self._response}

    def _encode(self, changes: list[Json]) -> bytes:
        return b"".join(
            wire.named_event(change | {"sequence_number": next(self._sequence_numbers)})
            for change in changes
        )
