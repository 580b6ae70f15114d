"""`/v1/responses`: a chat in the shapes of OpenAI's Responses API."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, ClassVar

import msgspec

from skipstone.errors import RequestError
from skipstone.frontend.generation import Generation
from skipstone.frontend.prepare import prepare, render_prompt
from skipstone.frontend.request import ChatRequest, ExportOptions
from skipstone.loaded import LoadedModel
from skipstone.protocols.body import Body, doc, unsupported
from skipstone.protocols.openai.constraints import RequestedFormat, ResponseFormat
from skipstone.protocols.openai.fields import ConversationFields
from skipstone.protocols.openai.responses.context import StoredContext, is_reference
from skipstone.protocols.openai.responses.history import History
from skipstone.protocols.openai.responses.output import OutputItems
from skipstone.protocols.openai.responses.renderer import ResponsesRenderer
from skipstone.protocols.openai.responses.tools import OfferedTools
from skipstone.protocols.openai.responses.truncation import messages_that_fit
from skipstone.protocols.unread import unread_field_warnings
from skipstone.protocols.wire import Json
from skipstone.text.tokenizer import PromptTooLongError

_PLAIN_TEXT = {"type": "text"}
_MESSAGE_FIELDS = ("role", "content", "type", "id", "status", "phase")
_PREVIOUS = "previous_response_id"
_NAMED_TYPES = 8  # In one warning.


class ReasoningOptions(Body):
    effort: Annotated[str | None, doc("As `reasoning_effort` in chat.")] = None
    summary: Annotated[str | None, doc("If set, the reasoning is also its own summary.")] = None


class TextOptions(Body):
    format: Annotated[dict[str, Any] | None, doc("As `response_format`, not nested.")] = None


class ResponsesBody(ConversationFields, kw_only=True):
    input: Annotated[
        str | list[Any] | None, doc("A user's message, or items. They follow any stored ones.")
    ] = None
    instructions: Annotated[str | None, doc("The system message, for this request only.")] = None
    max_output_tokens: Annotated[int | None, doc("The most tokens, reasoning included.")] = None
    reasoning: ReasoningOptions | None = None
    text: TextOptions | None = None
    include: Annotated[
        list[str] | None,
        doc('Takes "message.output_text.logprobs" and "reasoning.encrypted_content".'),
    ] = None
    top_logprobs: Annotated[int, doc("How many alternatives to list beside each token.")] = 0
    metadata: Annotated[dict[str, Any] | None, doc("Returned as it is.")] = None
    previous_response_id: Annotated[str | None, doc("A stored response to go on from.")] = None
    store: Annotated[bool, doc("Keep the response in the server's memory.")] = True
    truncation: Annotated[
        str, doc('"auto" leaves out the oldest messages, if the input is too long.')
    ] = "disabled"

    UNSUPPORTED: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **ConversationFields.UNSUPPORTED,
        "background": (False,),
        "conversation": (),
        "prompt": (),
    }
    IGNORED: ClassVar[frozenset[str]] = ConversationFields.IGNORED | {
        "access_programs",
        "client_metadata",  # Codex's.
        "max_tool_calls",  # It limits only hosted tools.
        "prompt_cache_options",
        "storage_routing",
    }
    EXAMPLE: ClassVar[Mapping[str, Any]] = {
        "input": "What is the capital of France?",
        "max_output_tokens": 16,
    }
    ID_PREFIX: ClassVar[str] = "resp"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.input is None and self.previous_response_id is None:
            raise RequestError("The request has no `input`, which is required.", "input")

    @cached_property
    def context(self) -> StoredContext | None:
        """The server sets it. A batch job has no store, and so leaves it unset."""
        return None

    @cached_property
    def response_id(self) -> str | None:
        """The server sets it where the reply's usual id is one that the client chose."""
        return None

    @property
    def input_items(self) -> list[Any]:
        if isinstance(self.input, str):
            return [{"role": "user", "content": self.input}]
        return self.input or []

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
        return self._request(self._kept)

    def prepare(self, model: LoadedModel) -> Generation:
        try:
            generation = super().prepare(model)
        except PromptTooLongError as error:
            if self.truncation != "auto":
                raise
            self._truncate(model, error.limit)
            generation = super().prepare(model)
        messages = (item for item in self._new_items if item.get("type") in (None, "message"))
        generation.warnings = [
            *_left_out("runs no hosted tools, so the model was not offered", self._tools.hosted),
            *_left_out("cannot read items of these types, so it left out", self._history.dropped),
            *unread_field_warnings(messages, _MESSAGE_FIELDS),
            *generation.warnings,
        ]
        _ = self._save  # It encodes the input, which belongs off the event loop too.
        return generation

    def count_tokens(self, model: LoadedModel) -> int:
        """The prompt's length, which may exceed the context unless the request truncates it."""
        count = len(render_prompt(model, self.to_request()).token_ids)
        if count >= model.max_model_len and self.truncation == "auto":
            self._truncate(model, model.max_model_len)
            return len(render_prompt(model, self.to_request()).token_ids)
        return count

    def renderer(self, generation: Generation, reply_id: str) -> ResponsesRenderer:
        settings = self._settings()
        output = OutputItems(
            self._tools.by_flat_name,
            summarize=settings["reasoning"]["summary"] is not None,
            encrypt=bool(self.context) and "reasoning.encrypted_content" in (self.include or ()),
        )
        return ResponsesRenderer(
            generation,
            self.response_id or reply_id,
            settings,
            output,
            include_reasoning=self.include_reasoning,
            save=self._save,
        )

    @cached_property
    def _new_items(self) -> list[Any]:
        """The input, with each reference replaced by its item."""
        items = list(self.input_items)
        if self.context:
            for index, stored in self.context.referenced.items():
                items[index] = msgspec.json.decode(stored.json)
        elif self.previous_response_id is not None:
            raise _no_store(_PREVIOUS)
        else:
            for index, item in enumerate(items):
                if is_reference(item):
                    raise _no_store(f"input[{index}]")
        return items

    @cached_property
    def _items(self) -> list[tuple[str, object]]:
        """The whole conversation, each item with the field that it came from."""
        earlier = self.context.earlier if self.context else ()
        return [
            *((_PREVIOUS, msgspec.json.decode(item.json)) for item in earlier),
            *((f"input[{index}]", item) for index, item in enumerate(self._new_items)),
        ]

    @cached_property
    def _history(self) -> History:
        return History(self.instructions, self._items)

    @cached_property
    def _kept(self) -> list[int]:
        """The indices of the history's messages that the model is to see."""
        return list(range(len(self._history.messages)))

    @cached_property
    def _tools(self) -> OfferedTools:
        return OfferedTools(self.tools or [], self._items)

    @cached_property
    def _save(self) -> Callable[[Json], bool] | None:
        return self.context.saver(self._new_items) if self.context and self.store else None

    def _request(self, kept: Iterable[int]) -> ChatRequest:
        for name in ("n", "prompt_logprobs", "return_token_ids"):  # A response cannot show them.
            if getattr(self, name) not in (None, 1 if name == "n" else False):
                raise unsupported(name)
        messages, tools = [self._history.messages[index] for index in kept], self._tools.tools
        names = {f"messages[{index}]": origin for index, (origin, _) in enumerate(messages)}
        names |= {f"tools[{index}]": tool.origin for index, tool in enumerate(tools)}
        names |= {"prompt": "input", "messages": "input"}
        names |= {"max_tokens": "max_output_tokens", "logprobs": "top_logprobs"}
        scored = self.top_logprobs or "message.output_text.logprobs" in (self.include or ())
        options = self.options(
            names, max_tokens=self._max_tokens, logprobs=self.top_logprobs if scored else None
        )
        request = self.chat_request(
            [message for _, message in messages],
            [tool.definition for tool in tools],
            self.reasoning.effort if self.reasoning else None,
            options,
        )
        return replace(request, tool_choice=self._tools.choice(self.tool_choice))

    @property
    def _max_tokens(self) -> int | None:
        return self.max_tokens if self.max_output_tokens is None else self.max_output_tokens

    def _truncate(self, model: LoadedModel, context_tokens: int) -> None:
        reply_tokens = min(self._max_tokens or context_tokens, context_tokens // 4)

        def fits(kept: list[int]) -> bool:
            try:  # Unlike a count, this stops tokenizing at the context's end.
                trial = prepare(model, replace(self._request(kept), constrain_tool_calls=False))
            except PromptTooLongError:
                return False
            return len(trial.requests[0].prompt) + reply_tokens <= context_tokens

        messages = [message for _, message in self._history.messages]
        kept = self._kept = messages_that_fit(messages, context_tokens, fits, model.image_processor)
        self.warnings.append(
            f"The input was too long, so the model saw {len(kept)} of its {len(messages)} "
            'messages. `truncation: "auto"` leaves out the oldest.'
        )

    def _settings(self) -> Json:
        """What a response repeats of its request."""
        same = ("instructions", "max_output_tokens", "parallel_tool_calls", "temperature", "top_p")
        # A batch job's lines are a stored format, so only a server adds the fields for clients.
        served, reasoning = self.context is not None, self.reasoning or ReasoningOptions()
        summary = reasoning.summary if served and reasoning.summary != "none" else None
        return {name: getattr(self, name) for name in same} | {
            "metadata": self.metadata or {},
            _PREVIOUS: self.previous_response_id,
            "reasoning": {"effort": reasoning.effort, "summary": summary},
            "store": served and self.store,
            "text": {"format": (self.text and self.text.format) or _PLAIN_TEXT},
            "tool_choice": self.tool_choice or "auto",
            "tools": self.tools or [],
            "truncation": "auto" if served and self.truncation == "auto" else "disabled",
        }


def _no_store(field: str) -> RequestError:
    return RequestError(
        f"A batch job stores no responses, so it cannot honour `{field}`. Send the earlier input "
        "and output items in `input`; their tokens are cached.",
        field,
    )


def _left_out(reason: str, types: Collection[str]) -> list[str]:
    named = ", ".join(f"`{kind[:40]}`" for kind in list(types)[:_NAMED_TYPES])
    more = " and others" if len(types) > _NAMED_TYPES else ""
    return [f"This server {reason} {named}{more}."] if types else []
