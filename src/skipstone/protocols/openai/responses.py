"""`/v1/responses`: a chat in the shapes of OpenAI's Responses API. Nothing is stored."""

import time
from collections.abc import Iterator, Mapping
from itertools import count
from typing import Annotated, Any, ClassVar

import msgspec

from skipstone.errors import RequestError
from skipstone.frontend.events import (
    CallArguments,
    CallFinished,
    CallStarted,
    Content,
    Finished,
    Reasoning,
    Update,
)
from skipstone.frontend.generation import Generation
from skipstone.frontend.request import ChatRequest, ExportOptions
from skipstone.frontend.summary import Summary
from skipstone.protocols import wire
from skipstone.protocols.base import Renderer
from skipstone.protocols.body import Body, doc, unsupported
from skipstone.protocols.errors import ApiError
from skipstone.protocols.openai import tokens
from skipstone.protocols.openai.constraints import RequestedFormat, ResponseFormat
from skipstone.protocols.openai.errors import error_details
from skipstone.protocols.openai.fields import ConversationFields
from skipstone.protocols.openai.replies import ChatLogprob
from skipstone.protocols.openai.responses_input import as_messages, as_tools
from skipstone.protocols.openai.responses_output import OutputItems
from skipstone.protocols.openai.usage import statistics
from skipstone.protocols.wire import Json

_PLAIN_TEXT = {"type": "text"}


class ReasoningOptions(Body):
    effort: Annotated[str | None, doc("As `reasoning_effort` in chat.")] = None


class TextOptions(Body):
    format: Annotated[dict[str, Any] | None, doc("As `response_format`, not nested.")] = None


class ResponsesBody(ConversationFields, kw_only=True):
    input: Annotated[str | list[Any], doc("A user's message, or every item so far.")]
    instructions: Annotated[str | None, doc("The system message.")] = None
    max_output_tokens: Annotated[int | None, doc("The most tokens, reasoning included.")] = None
    reasoning: ReasoningOptions | None = None
    text: TextOptions | None = None
    include: Annotated[list[str] | None, doc('Takes "message.output_text.logprobs".')] = None
    top_logprobs: Annotated[int, doc("How many alternatives to list beside each token.")] = 0
    metadata: Annotated[dict[str, Any] | None, doc("Returned as it is.")] = None
    previous_response_id: Annotated[str | None, doc("Refused, as nothing is stored.")] = None

    UNSUPPORTED: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **ConversationFields.UNSUPPORTED,
        "background": (False,),
        "conversation": (),
        "prompt": (),
    }
    # `max_tool_calls` limits only hosted tools, and `truncation` allows a cut but demands none.
    IGNORED: ClassVar[frozenset[str]] = ConversationFields.IGNORED | {
        "max_tool_calls",
        "truncation",
    }
    EXAMPLE: ClassVar[Mapping[str, Any]] = {
        "input": "What is the capital of France?",
        "max_output_tokens": 16,
    }
    ID_PREFIX: ClassVar[str] = "resp"

    def formats(self) -> Iterator[RequestedFormat]:
        if self.text and self.text.format is not None:
            try:  # It stays as it was sent, for the response to repeat.
                form = msgspec.convert(self.text.format, ResponseFormat)
            except msgspec.ValidationError as error:
                raise RequestError(f"`text.format` is invalid. {error}.", "text.format") from None
            yield from form.formats("text.format")
        yield from super().formats()

    def export_options(self) -> ExportOptions | None:
        if self.kv_transfer_params not in (None, {}, {"export_hidden_states": False}):
            raise unsupported("kv_transfer_params")
        return None

    def to_request(self) -> ChatRequest:
        if self.previous_response_id is not None:
            raise RequestError(
                "This server stores no responses, so it cannot honour `previous_response_id`. Send "
                "the earlier input and output items in `input`; their tokens are cached.",
                "previous_response_id",
            )
        for name in ("n", "prompt_logprobs", "return_token_ids"):  # A response cannot show them.
            if getattr(self, name) not in (None, 1 if name == "n" else False):
                raise unsupported(name)
        messages = as_messages(self.instructions, self.input)
        names = {f"messages[{index}]": origin for index, (origin, _) in enumerate(messages)}
        names |= {"prompt": "input", "messages": "input"}
        names |= {"max_tokens": "max_output_tokens", "logprobs": "top_logprobs"}
        scored = self.top_logprobs or "message.output_text.logprobs" in (self.include or ())
        limit = self.max_tokens if self.max_output_tokens is None else self.max_output_tokens
        options = self.options(
            names, max_tokens=limit, logprobs=self.top_logprobs if scored else None
        )
        effort = self.reasoning.effort if self.reasoning else None
        return self.chat_request(
            [each for _, each in messages], as_tools(self.tools), effort, options
        )

    def renderer(self, generation: Generation, reply_id: str) -> "_ResponsesRenderer":
        return _ResponsesRenderer(self, generation, reply_id)


class _ResponsesRenderer(Renderer):
    """Builds the response object. A stream's events are the changes that it makes to it."""

    def __init__(self, body: ResponsesBody, generation: Generation, reply_id: str) -> None:
        self._model = generation.model
        self._include_reasoning = body.include_reasoning
        self._output = OutputItems()
        self._sequence_numbers = count()
        self._logprobs: list[ChatLogprob] = []  # Of tokens whose text has not come out yet.
        self._response: Json = {
            "id": reply_id,
            "object": "response",
            "created_at": int(time.time()),
            "model": generation.model.name,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._output.items,
            "usage": None,
            **_settings(body),
            **({"warnings": generation.warnings} if generation.warnings else {}),
        }

    def start_stream(self) -> bytes:
        return self._encode([self._snapshot("created"), self._snapshot("in_progress")])

    def stream(self, update: Update) -> bytes:
        return self._encode(self._apply(update))

    def fail_stream(self, error: ApiError) -> bytes:
        closing, details = self._output.close_text("incomplete"), error_details(error)
        failure = {"code": "server_error", "message": str(error)}
        self._response.update(status="failed", error=failure)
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
                    changes += output.finish_call()
                case Finished():
                    assert update.summary, "a response has one choice"
                    changes += self._finish(update.summary, truncated=event.reason == "length")
            self._logprobs = []
        return changes

    def _finish(self, summary: Summary, *, truncated: bool) -> list[Json]:
        status = "incomplete" if truncated else "completed"
        changes = [] if self._output.items else self._output.add_text(Content(""), [])
        changes += self._output.close_text(status)
        cached = {"cached_tokens": summary.cached_tokens, "cache_write_tokens": 0}
        self._response.update(
            status=status,
            completed_at=None if truncated else int(time.time()),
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
        return [*changes, self._snapshot(status)]

    def _snapshot(self, name: str) -> Json:
        return {"type": f"response.{name}", "response": self._response}

    def _encode(self, changes: list[Json]) -> bytes:
        return b"".join(
            wire.named_event(change | {"sequence_number": next(self._sequence_numbers)})
            for change in changes
        )


def _settings(body: ResponsesBody) -> Json:
    """What a response repeats of its request."""
    same = ("instructions", "max_output_tokens", "parallel_tool_calls", "temperature", "top_p")
    return {name: getattr(body, name) for name in same} | {
        "metadata": body.metadata or {},
        "previous_response_id": None,
        "reasoning": {"effort": body.reasoning and body.reasoning.effort, "summary": None},
        "store": False,
        "text": {"format": (body.text and body.text.format) or _PLAIN_TEXT},
        "tool_choice": body.tool_choice or "auto",
        "tools": body.tools or [],
        "truncation": "disabled",
    }
