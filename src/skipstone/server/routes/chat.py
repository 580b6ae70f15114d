"""`/v1/chat/completions`: answer a conversation, through the model's chat template."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar

from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from skipstone.chat.formats.base import Call, to_json
from skipstone.chat.parser import Content, Part
from skipstone.chat.prompt import ChatPrompt
from skipstone.chat.reader import ChoiceReader
from skipstone.errors import RequestError
from skipstone.loaded import LoadedModel
from skipstone.server import logprobs
from skipstone.server.accounting import annotations
from skipstone.server.conversation import ConversationBody
from skipstone.server.http.body import doc, read_body
from skipstone.server.http.exchange import hold_model, prepare
from skipstone.server.http.routing import Endpoint
from skipstone.server.http.wire import Json
from skipstone.server.reply import Reply
from skipstone.text.tokenizer import Tokenizer
from skipstone.types import Delta


class ChatBody(ConversationBody, kw_only=True):
    messages: Annotated[list[Any], doc("Objects with a `role` and a `content`.")]
    max_completion_tokens: Annotated[int | None, doc("Wins over `max_tokens`.")] = None
    logprobs: Annotated[bool, doc("Give each token's log-probability.")] = False
    top_logprobs: Annotated[int, doc("How many alternatives to list beside each.")] = 0
    reasoning_effort: Annotated[
        str | None, doc('For the template. "none" turns `enable_thinking` off, and the rest on.')
    ] = None
    add_generation_prompt: Annotated[
        bool | None, doc("Open the assistant's turn. True, unless a message is continued.")
    ] = None
    continue_final_message: Annotated[bool, doc("Leave the last message open.")] = False
    add_special_tokens: Annotated[bool, doc("Add the tokenizer's BOS to the template's.")] = False
    documents: Annotated[list[Any] | None, doc("For templates that take documents.")] = None
    echo: Annotated[bool, doc("Start the reply with the message that it continues.")] = False

    UNSUPPORTED: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **ConversationBody.UNSUPPORTED,
        "audio": (),
        "chat_template": (),
        "function_call": ("none", "auto"),
        "functions": ([],),
        "modalities": (["text"],),
        "web_search_options": (),
    }
    EXAMPLE: ClassVar[Mapping[str, Any]] = {
        "messages": [{"role": "user", "content": "What is the capital of France?"}],
        "max_tokens": 16,
    }


async def create_chat_completion(http: HttpRequest) -> Response:
    """Answer a conversation, with reasoning and tool calls apart from the content."""
    body = await read_body(http, ChatBody)
    model = await hold_model(http, body.model)
    return await prepare(http, _prepare, model, body)


def prompt_ids(model: LoadedModel, body: ChatBody) -> list[int]:
    """The prompt that the route would make, before any truncation, however long it is."""
    return _prompt(model, body, None).token_ids


def _prompt(model: LoadedModel, body: ChatBody, limit: int | None) -> ChatPrompt:
    return body.chat_prompt(
        model,
        body.messages,
        body.reasoning_effort,
        tools=body.tools,
        documents=body.documents,
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
        add_special_tokens=body.add_special_tokens,
        limit=limit,
    )


def _prepare(model: LoadedModel, body: ChatBody) -> Reply:
    if body.top_logprobs and not body.logprobs:
        raise RequestError("`top_logprobs` needs `logprobs` set to true.", "top_logprobs")
    spelling = {"prompt": "messages", "logprobs": "top_logprobs"}
    max_tokens = body.max_tokens
    if body.max_completion_tokens is not None:
        max_tokens, spelling["max_tokens"] = body.max_completion_tokens, "max_completion_tokens"
    params = body.sampling_params(
        max_tokens=max_tokens, logprobs=body.top_logprobs if body.logprobs else None
    )
    prompt = _prompt(model, body, body.token_limit(model))
    request, warnings = body.chat_request(model, prompt, params, spelling)
    renderer = _Renderer(model.tokenizer, body, prompt, request.prompt)
    return Reply(model, body, [request], renderer, warnings)


class _Renderer:
    id_prefix = "chatcmpl"
    chunk_object = "chat.completion.chunk"
    whole_object = "chat.completion"

    def __init__(
        self, tokenizer: Tokenizer, body: ChatBody, prompt: ChatPrompt, ids: Sequence[int]
    ) -> None:
        self._tokenizer = tokenizer
        self._body = body
        self._prompt = prompt
        self._ids = ids
        self._readers: dict[int, ChoiceReader] = {}
        self._calls: dict[int, int] = {}  # How many each choice has made.

    def chunks(self, position: int, delta: Delta) -> list[Json]:
        def chunk(message: Json, **fields: Any) -> Json:
            blank = {"index": delta.index, "delta": message, "logprobs": None}
            return {"choices": [{**blank, "finish_reason": None, **fields}]}

        chunks = []
        if (reader := self._readers.get(delta.index)) is None:
            # The role waits for the first token, so that timing the first chunk times that too.
            about_prompt = {} if self._readers else self._about_prompt(delta)
            echoed = self._prompt.continued if self._body.echo else ""
            chunks.append(chunk({"role": "assistant", "content": echoed}) | about_prompt)
            reader = self._readers[delta.index] = ChoiceReader(self._prompt.shape, self._tokenizer)

        fields: Json = annotations(self._tokenizer, delta)
        if self._body.logprobs:
            fields["logprobs"] = logprobs.chat_logprobs(self._tokenizer, delta.logprobs or ())
        if self._body.return_token_ids:
            fields["token_ids"] = list(delta.token_ids)
        # One kind of part to a chunk, as some clients read only the first kind that they find.
        for part in reader.push(delta):
            if message := self._message(part, delta.index):
                chunks.append(chunk(message, **fields))
                fields = {}
        if fields:
            chunks.append(chunk({"content": ""}, **fields))

        if (reason := reader.finish_reason(delta)) is not None:
            chunks.append(chunk({}, finish_reason=reason, stop_reason=delta.stop_reason))
        return chunks

    def whole_choice(self, folded: Json) -> Json:
        if calls := folded["delta"].get("tool_calls"):
            folded["delta"]["content"] = folded["delta"]["content"] or None
            for call in calls:
                del call["index"]
        return {"message" if key == "delta" else key: value for key, value in folded.items()}

    def usage_details(self) -> Json:
        count = sum(reader.reasoning_tokens for reader in self._readers.values())
        return {"completion_tokens_details": {"reasoning_tokens": count}}

    def _message(self, part: Part, choice: int) -> Json:
        if isinstance(part, Content):
            return {"content": part.text}
        if isinstance(part, Call):
            index = self._calls[choice] = self._calls.get(choice, -1) + 1
            function = {"name": part.name, "arguments": to_json(part.arguments)}
            call = {"index": index, "id": self._prompt.new_call_id(), "type": "function"}
            return {"tool_calls": [call | {"function": function}]}
        shown = self._body.include_reasoning
        return {"reasoning": part.text, "reasoning_content": part.text} if shown else {}

    def _about_prompt(self, delta: Delta) -> Json:
        fields: Json = {}
        if self._body.return_token_ids:
            fields["prompt_token_ids"] = self._ids
        if self._body.prompt_logprobs is not None:
            fields["prompt_logprobs"] = logprobs.prompt_logprobs(
                self._tokenizer, delta.prompt_logprobs or (), self._body.prompt_logprobs
            )
        return fields


ROUTES = [
    Endpoint("POST", "/v1/chat/completions", create_chat_completion, body=ChatBody, streams=True)
]
