"""The routes of OpenAI's Responses API."""

from typing import Literal, TypedDict
from uuid import uuid4

from starlette.requests import Request
from starlette.responses import Response

from skipstone.errors import RequestError
from skipstone.protocols.errors import ApiError
from skipstone.protocols.openai.replies import ResponsesReply
from skipstone.protocols.openai.responses.body import ResponsesBody
from skipstone.protocols.openai.responses.context import StoredContext
from skipstone.protocols.openai.responses.input_items import ItemList, list_items
from skipstone.protocols.openai.responses.store import StoredResponse, not_stored
from skipstone.protocols.wire import EVENT_STREAM
from skipstone.server.generate import respond
from skipstone.server.http.body import describe_limit, max_bytes, read_body
from skipstone.server.http.exchange import Exchange, hold_model, run_in_thread
from skipstone.server.http.responses import JsonResponse
from skipstone.server.http.routing import Endpoint


class InputTokensReply(TypedDict):
    object: Literal["response.input_tokens"]
    input_tokens: int


class DeletedResponse(TypedDict):
    id: str
    object: Literal["response"]
    deleted: bool


async def create_response(http: Request) -> Response:
    """Answer a conversation, as items of reasoning, text and tool calls.

    Unless `store` is false, the response stays in memory for as long as there is room, and a later
    request with the same API key can name it as `previous_response_id`.
    """
    body = await _read_with_context(http)
    if body.store and "x-request-id" in http.headers:  # Whoever knows the id can read the response.
        body.response_id = f"{body.ID_PREFIX}-{uuid4().hex}"
    return await respond(http, body)


async def count_input_tokens(http: Request) -> Response:
    """Count the tokens of a request's prompt, without answering it."""
    body = await _read_with_context(http)
    model = await hold_model(http, body.model)
    count = await run_in_thread(http, lambda: body.count_tokens(model))
    return JsonResponse(InputTokensReply(object="response.input_tokens", input_tokens=count))


async def retrieve_response(http: Request) -> Response:
    """Give a stored response, as it was when it ended."""
    stored = _find(http)
    if http.query_params.get("stream", "false").lower() != "false":
        raise RequestError("A stored response has no events. Leave `stream` out.", "stream")
    return Response(stored.json, media_type=JsonResponse.media_type)


async def delete_response(http: Request) -> Response:
    """Forget a stored response.

    Responses that went on from it keep its items in their histories, until they go too.
    """
    exchange, response_id = Exchange.of(http.scope), http.path_params["response_id"]
    if not exchange.state.responses.delete(exchange.api_key_id, response_id):
        raise _not_found(response_id)
    return JsonResponse(DeletedResponse(id=response_id, object="response", deleted=True))


async def list_input_items(http: Request) -> Response:
    """List the items that a stored response answered, with those of the responses before it.

    A page has `limit` items: 20 by default, and at most 100. They are newest first, unless `order`
    is `asc`. For the next page, give this one's `last_id` as `after`.
    """
    return JsonResponse(list_items(_find(http).turn.context(), http.query_params))


async def _read_with_context(http: Request) -> ResponsesBody:
    body, exchange = await read_body(http, ResponsesBody), Exchange.of(http.scope)
    state, with_images = exchange.state, exchange.state.models.may_read_images
    context = body.context = StoredContext(
        state.responses, exchange.api_key_id, body.previous_response_id, body.input_items
    )
    # Stored items cost as much to render as if they had been sent, so they count as body.
    exchange.image_sizes += context.image_sizes if with_images else ()
    too_much_text = exchange.text_bytes + context.size > state.settings.max_body_bytes
    if too_much_text or exchange.body_bytes + context.size > max_bytes(state, with_images):
        raise ApiError(
            413,
            "With the stored items that it refers to, the request is larger than "
            f"{describe_limit(state, with_images)}. Start again from a shorter `input`, or raise "
            "--max-body-bytes.",
            code="request_too_large",
        )
    state.body_bytes.acquire(context.size)
    exchange.body_bytes += context.size  # Released with the body's own.
    return body


def _find(http: Request) -> StoredResponse:
    exchange, response_id = Exchange.of(http.scope), http.path_params["response_id"]
    if stored := exchange.state.responses.response(exchange.api_key_id, response_id):
        return stored
    raise _not_found(response_id)


def _not_found(response_id: str) -> ApiError:
    return not_stored(404, "response", response_id, "response_id", "response_not_found")


_ONE = "/v1/responses/{response_id}"
ROUTES = [
    Endpoint("/v1/responses", create_response, ResponsesBody, ResponsesReply, streams=EVENT_STREAM),
    Endpoint("/v1/responses/input_tokens", count_input_tokens, ResponsesBody, InputTokensReply),
    Endpoint(_ONE, retrieve_response, reply=ResponsesReply),
    Endpoint(_ONE, delete_response, reply=DeletedResponse, method="DELETE"),
    Endpoint(
        f"{_ONE}/input_items", list_input_items, reply=ItemList, query=("after", "limit", "order")
    ),
]
