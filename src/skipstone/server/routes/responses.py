"""`/v1/responses`: a chat in the shapes of OpenAI's Responses API. Nothing is stored."""

import re
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from itertools import count
from typing import Annotated, Any, ClassVar

import msgspec
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from skipstone.chat.formats.base import Call
from skipstone.chat.parser import Content
from skipstone.chat.prompt import ChatPrompt
from skipstone.chat.reader import ChoiceReader
from skipstone.errors import RequestError
from skipstone.loaded import LoadedModel
from skipstone.server.accounting import annotations, token_usage
from skipstone.server.constraints.fields import ResponseFormat
from skipstone.server.conversation import ConversationBody
from skipstone.server.events import Event
from skipstone.server.http import wire
from skipstone.server.http.body import Body, doc, read_body, unsupported
from skipstone.server.http.errors import ApiError
from skipstone.server.http.exchange import Exchange, hold_model, prepare
from skipstone.server.http.routing import Endpoint
from skipstone.server.http.wire import Json
from skipstone.server.logprobs import chat_logprobs
from skipstone.server.reply import BaseReply
from skipstone.server.response_input import as_messages, as_tools
from skipstone.server.response_output import Output
from skipstone.types import Request

_PLAIN_TEXT = {"type": "text"}


class ReasoningOptions(Body):
    effort: Annotated[str | None, doc("As `reasoning_effort` in chat.")] = None


class TextOptions(Body):
    format: Annotated[dict[str, Any] | None, doc("As `response_format`, not nested.")] = None


class ResponsesBody(ConversationBody, kw_only=True):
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
        **ConversationBody.UNSUPPORTED,
        "background": (False,),
        "conversation": (),
        "prompt": (),
    }
    # The first limits only tools that a server runs. The second permits a cut, and demands none.
    HARMLESS: ClassVar[frozenset[str]] = ConversationBody.HARMLESS | {
        "max_tool_calls",
        "truncation",
    }
    EXAMPLE: ClassVar[Mapping[str, Any]] = {
        "input": "What is the capital of France?",
        "max_output_tokens": 16,
    }

    def asked(self) -> Iterator[tuple[str, str, Any]]:
        if self.text and self.text.format is not None:
            try:  # It stays as it was sent, for the response to repeat.
                form = msgspec.convert(self.text.format, ResponseFormat)
            except msgspec.ValidationError as error:
                raise RequestError(f"`text.format` is invalid. {error}.", "text.format") from None
            yield from form.asked("text.format")
        yield from super().asked()


async def create_response(http: HttpRequest) -> Response:
    """Answer a conversation, as items of reasoning, text and function calls.

    Nothing is stored, so `input` holds the whole conversation.
    """
    body = await read_body(http, ResponsesBody)
    model = await hold_model(http, body.model)
    prompt, request, warnings = await prepare(http, _prepare, model, body)
    return _Reply(model, body, prompt, request, warnings, Exchange.of(http.scope).reply_id("resp"))


def _prepare(
    model: LoadedModel, body: ResponsesBody
) -> tuple[ChatPrompt, Request, tuple[str, ...]]:
    if body.previous_response_id is not None:
        raise RequestError(
            "This server stores no responses, so it cannot honour `previous_response_id`. Send the "
            "earlier input and output items in `input`; their tokens are cached.",
            "previous_response_id",
        )
    for name in ("n", "prompt_logprobs", "return_token_ids"):  # A response has no place for them.
        if getattr(body, name) not in (None, 1 if name == "n" else False):
            raise unsupported(name)
    if body.kv_transfer_params not in (None, {}, {"export_hidden_states": False}):
        raise unsupported("kv_transfer_params")
    scored = body.top_logprobs or "message.output_text.logprobs" in (body.include or ())
    params = body.sampling_params(
        max_tokens=body.max_tokens if body.max_output_tokens is None else body.max_output_tokens,
        logprobs=body.top_logprobs if scored else None,
    )
    found = as_messages(body.instructions, body.input)
    try:
        prompt = body.chat_prompt(
            model,
            [message for _, message in found],
            body.reasoning.effort if body.reasoning else None,
            tools=as_tools(body.tools),
            limit=body.token_limit(model),
        )
    except RequestError as error:
        raise _respelt(error, [origin for origin, _ in found]) from None
    spelling = {"prompt": "input", "max_tokens": "max_output_tokens", "logprobs": "top_logprobs"}
    return prompt, *body.chat_request(model, prompt, params, spelling)


def _respelt(error: RequestError, origins: list[str]) -> RequestError:
    """The error in the terms of this request, not of the chat that was made from it."""
    if not (found := re.match(r"messages(?:\[(\d+)\](?:\.tool_calls.*)?)?", error.param or "")):
        return error
    origin = origins[int(found[1])] if found[1] else "input"
    message = re.sub(r"`messages(\[\d+\](\.tool_calls\[\d+\])?)?", f"`{origin}", str(error))
    return type(error)(message, origin)


class _Reply(BaseReply):
    def __init__(
        self,
        model: LoadedModel,
        body: ResponsesBody,
        prompt: ChatPrompt,
        request: Request,
        warnings: tuple[str, ...],
        id_: str,
    ) -> None:
        super().__init__(model, body, [request])
        self._tokenizer = model.tokenizer
        self._prompt = prompt
        self._include_reasoning = body.include_reasoning
        self._reader = ChoiceReader(prompt.shape, model.tokenizer)
        self._output = Output()
        self._numbers = count()
        self._response: Json = {
            "id": id_,
            "object": "response",
            "created_at": int(time.time()),
            "model": model.name,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._output.items,
            "usage": None,
            **_settings(body),
            **({"warnings": warnings} if warnings else {}),
        }

    async def frames(self, events: AsyncIterator[Event]) -> AsyncIterator[bytes]:
        yield self._encode([self._state("created"), self._state("in_progress")])
        async for changes in self._changes(events):
            if changes:
                yield self._encode(changes)

    async def whole(self, events: AsyncIterator[Event]) -> Json:
        async for _ in self._changes(events):
            pass
        return self._response

    def failure(self, error: ApiError) -> bytes:
        closing, details = self._output.close("incomplete"), error.as_json()
        self._response.update(
            status="failed", error={"code": "server_error", "message": str(error)}
        )
        # The API's own event is flat, but the `openai` package raises only on the nested form.
        notice = details | {"type": "error", "error": details}
        return self._encode([*closing, notice, self._state("failed")])

    async def _changes(self, events: AsyncIterator[Event]) -> AsyncIterator[list[Json]]:
        scores: list[Json] = []  # Of tokens whose text has not come out yet.
        async for _, delta in events:
            if delta.logprobs:
                scores += chat_logprobs(self._tokenizer, delta.logprobs)["content"]
            for name, entries in annotations(self._tokenizer, delta).items():
                self._response.setdefault(name, []).extend(entries)
            changes = []
            for part in self._reader.push(delta):
                if isinstance(part, Call):
                    changes += self._output.add_call(part, self._prompt.new_call_id())
                elif self._include_reasoning or isinstance(part, Content):
                    changes += self._output.add_text(part, scores)
                scores = []
            if delta.finish_reason is not None:
                changes += self._finish(cut=delta.finish_reason == "length")
            yield changes

    def _finish(self, *, cut: bool) -> list[Json]:
        status, (usage,) = "incomplete" if cut else "completed", self.tally.usages
        changes = [] if self._output.items else self._output.add_text(Content(""), [])
        changes += self._output.close(status)
        self._response.update(
            status=status,
            completed_at=None if cut else int(time.time()),
            incomplete_details={"reason": "max_output_tokens"} if cut else None,
            usage={
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": self._reader.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
            mtplx_stats=self.tally.mtplx_stats(),
            token_usage=token_usage([usage]),
        )
        return [*changes, self._state(status)]

    def _state(self, name: str) -> Json:
        return {"type": f"response.{name}", "response": self._response}

    def _encode(self, changes: list[Json]) -> bytes:
        return b"".join(
            b"event: %b\n" % change["type"].encode()
            + wire.event(change | {"sequence_number": next(self._numbers)})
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


ROUTES = [Endpoint("POST", "/v1/responses", create_response, body=ResponsesBody, streams=True)]
