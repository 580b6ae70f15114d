"""vLLM's routes for clients that have no tokenizer of their own."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, TypedDict

from starlette.requests import Request
from starlette.responses import Response

from skipstone.engine.checks import check_token_ids
from skipstone.errors import RequestError
from skipstone.loaded import LoadedModel
from skipstone.protocols.body import Body, ModelName, doc
from skipstone.protocols.pooling.tasks import ServedModel
from skipstone.server.http.body import read_body
from skipstone.server.http.exchange import Exchange, hold_any, run_in_thread
from skipstone.server.http.responses import JsonResponse
from skipstone.server.http.routing import Endpoint


class TokenizeBody(Body, kw_only=True):
    model: ModelName = None
    prompt: Annotated[str | None, doc("Raw text. Send this or `messages`.")] = None
    messages: Annotated[list[Any] | None, doc("A conversation, as chat takes it.")] = None
    add_special_tokens: Annotated[
        bool | None, doc("Let the tokenizer add its BOS; by default, only to `prompt`.")
    ] = None
    return_token_strs: Annotated[bool, doc("Add each token's text, as `token_strs`.")] = False
    tools: Annotated[list[Any] | None, doc("As in chat.")] = None
    add_generation_prompt: Annotated[bool | None, doc("As in chat.")] = None
    continue_final_message: Annotated[bool, doc("As in chat.")] = False
    chat_template_kwargs: Annotated[dict[str, Any] | None, doc("As in chat.")] = None

    UNSUPPORTED: ClassVar[Mapping[str, tuple[object, ...]]] = {"chat_template": ()}
    TAKES_IMAGES: ClassVar[bool] = True
    EXAMPLE: ClassVar[Mapping[str, Any]] = {"prompt": "Rain fell all night."}


class DetokenizeBody(Body, kw_only=True):
    model: ModelName = None
    tokens: Annotated[list[int], doc("Token ids.")]

    EXAMPLE: ClassVar[Mapping[str, Any]] = {"tokens": [72, 105]}


class TokenizeReply(TypedDict):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class DetokenizeReply(TypedDict):
    prompt: str


async def tokenize(http: Request) -> Response:
    """Turn a text or a conversation into the token ids that the model would read.

    The reply has `tokens`, their `count`, and the model's `max_model_len`, which they may exceed.
    """
    body = await read_body(http, TokenizeBody)
    if (body.prompt is None) == (body.messages is None):
        raise RequestError("Send either `prompt` or `messages`.", "prompt")
    model = await hold_any(http, body.model, "generate" if body.prompt is None else None)
    return await run_in_thread(http, lambda: _tokenize(model, body))


def _tokenize(model: ServedModel, body: TokenizeBody) -> Response:
    tokenizer = model.tokenizer
    if body.prompt is not None:
        ids = tokenizer.encode(body.prompt, add_special_tokens=body.add_special_tokens is not False)
    else:
        assert isinstance(model, LoadedModel)
        ids = model.chat.prompt(
            body.messages,
            tools=body.tools,
            add_generation_prompt=body.add_generation_prompt,
            continue_final_message=body.continue_final_message,
            add_special_tokens=bool(body.add_special_tokens),
            chat_template_kwargs=body.chat_template_kwargs,
        ).token_ids
    texts = list(map(tokenizer.token_text, ids)) if body.return_token_strs else None
    limit = model.max_model_len
    reply = TokenizeReply(count=len(ids), max_model_len=limit, tokens=ids, token_strs=texts)
    return JsonResponse(reply)


async def detokenize(http: Request) -> Response:
    """Turn token ids into text, special tokens included. The reply has it as `prompt`."""
    body = await read_body(http, DetokenizeBody)
    model = await hold_any(http, body.model)
    return await run_in_thread(http, lambda: _detokenize(model, body))


def _detokenize(model: ServedModel, body: DetokenizeBody) -> Response:
    padded_size = model.vocab_size if isinstance(model, LoadedModel) else 0
    ids = check_token_ids("tokens", body.tokens, max(padded_size, model.tokenizer.vocab_size))
    return JsonResponse(DetokenizeReply(prompt=model.tokenizer.decode(ids)))


async def tokenizer_info(http: Request) -> Response:
    """Give the tokenizer's configuration, with its special tokens as text and its chat template."""
    name, pool = http.query_params.get("model"), Exchange.of(http.scope).state.models
    slot = await pool.find(name)
    kind = await pool.kind(slot.name)
    model = await hold_any(http, slot.name, "generate" if kind and kind.also_generates else None)
    # File paths are left out: they are from the machine on which the tokenizer was saved.
    config = {
        name: value.get("content") if name.endswith("_token") and isinstance(value, dict) else value
        for name, value in model.tokenizer.config.items()
        if not name.endswith(("_file", "_path"))
    }
    absent = dict.fromkeys(("bos_token", "eos_token", "pad_token"))
    own = model.template if isinstance(model, LoadedModel) else None
    template = {"chat_template": own and own.source}
    return JsonResponse({"tokenizer_class": "PreTrainedTokenizerFast"} | absent | config | template)


ROUTES = [
    Endpoint("/tokenize", tokenize, TokenizeBody, TokenizeReply),
    Endpoint("/detokenize", detokenize, DetokenizeBody, DetokenizeReply),
    Endpoint("/tokenizer_info", tokenizer_info, query=("model",)),
]
