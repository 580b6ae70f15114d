"""`/v1/chat/completions`: answer a conversation, through the model's chat template."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from skipstone.chat.prompt import encode_chat
from skipstone.errors import RequestError
from skipstone.loaded import LoadedModel
from skipstone.server import logprobs
from skipstone.server.body import read_body
from skipstone.server.exchange import hold_model, prepare
from skipstone.server.generation import GenerationBody
from skipstone.server.reply import Reply
from skipstone.server.routing import Endpoint
from skipstone.server.wire import Json
from skipstone.text.tokenizer import Tokenizer
from skipstone.types import Delta


class ChatBody(GenerationBody, kw_only=True):
    messages: list[Any]  # `skipstone.chat` checks them, as it does for the Python API.
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    add_generation_prompt: bool = True
    chat_template_kwargs: dict[str, Any] | None = None

    UNSUPPORTED: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **GenerationBody.UNSUPPORTED,
        "add_special_tokens": (False,),
        "audio": (),
        "chat_template": (),
        "continue_final_message": (False,),
        "documents": ([],),
        "echo": (False,),
        "function_call": ("none", "auto"),
        "functions": ([],),
        "modalities": (["text"],),
        "thinking_token_budget": (-1,),
        "tool_choice": ("none", "auto"),
        "tools": ([],),
        "web_search_options": (),
    }
    HARMLESS: ClassVar[frozenset[str]] = GenerationBody.HARMLESS | {"parallel_tool_calls"}


async def create_chat_completion(http: HttpRequest) -> Response:
    body = await read_body(http, ChatBody)
    model = await hold_model(http, body.model)
    return await prepare(http, _prepare, model, body)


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

    variables = body.chat_template_kwargs or {}
    if taken := sorted(variables.keys() & {"messages", "add_generation_prompt"}):
        raise RequestError(
            f"`{taken[0]}` is a field of the request. Move it out of `chat_template_kwargs`.",
            "chat_template_kwargs",
        )
    ids = encode_chat(
        model.template,
        model.tokenizer,
        body.messages,
        add_generation_prompt=body.add_generation_prompt,
        **variables,
    )
    request = body.request(model, ids, params, spelling)
    return Reply(model, body, [request], _Renderer(model.tokenizer, body, ids))


class _Renderer:
    id_prefix = "chatcmpl"
    chunk_object = "chat.completion.chunk"
    whole_object = "chat.completion"

    def __init__(self, tokenizer: Tokenizer, body: ChatBody, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._body = body
        self._prompt = prompt
        self._opened: set[int] = set()

    def chunks(self, position: int, delta: Delta) -> list[Json]:
        def chunk(message: Json, **fields: Any) -> Json:
            blank = {"index": delta.index, "delta": message, "logprobs": None}
            return {"choices": [{**blank, "finish_reason": None, **fields}]}

        chunks = []
        if delta.index not in self._opened:
            # The role waits for the first token, so that timing the first chunk times that too.
            about_prompt = {} if self._opened else self._about_prompt(delta)
            chunks.append(chunk({"role": "assistant", "content": ""}) | about_prompt)
            self._opened.add(delta.index)

        fields: Json = {}
        if self._body.logprobs:
            fields["logprobs"] = logprobs.chat_logprobs(self._tokenizer, delta.logprobs or ())
        if self._body.return_token_ids:
            fields["token_ids"] = list(delta.token_ids)
        if delta.text or fields:
            chunks.append(chunk({"content": delta.text}, **fields))

        if delta.finish_reason is not None:
            reasons = {"finish_reason": delta.finish_reason, "stop_reason": delta.stop_reason}
            chunks.append(chunk({}, **reasons))
        return chunks

    def whole_choice(self, folded: Json) -> Json:
        return {"message" if key == "delta" else key: value for key, value in folded.items()}

    def _about_prompt(self, delta: Delta) -> Json:
        fields: Json = {}
        if self._body.return_token_ids:
            fields["prompt_token_ids"] = self._prompt
        if self._body.prompt_logprobs is not None:
            fields["prompt_logprobs"] = logprobs.prompt_logprobs(
                self._tokenizer, delta.prompt_logprobs or (), self._body.prompt_logprobs
            )
        return fields


ROUTES = [
    Endpoint("POST", "/v1/chat/completions", create_chat_completion, body=ChatBody, streams=True)
]
