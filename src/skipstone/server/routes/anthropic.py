"""The routes of Anthropic's Messages API. protocols/anthropic has their bodies and renderer."""

from starlette.requests import Request
from starlette.responses import Response

from skipstone.protocols.anthropic.errors import error_body
from skipstone.protocols.anthropic.messages import CountTokensBody, MessagesBody
from skipstone.protocols.anthropic.replies import CountTokensReply, MessageReply
from skipstone.protocols.wire import EVENT_STREAM
from skipstone.server.generate import generate
from skipstone.server.http.body import read_body
from skipstone.server.http.exchange import hold_model, run_in_thread
from skipstone.server.http.responses import JsonResponse
from skipstone.server.http.routing import Endpoint


async def create_message(http: Request) -> Response:
    """Answer a conversation in Anthropic's format, as blocks of thinking, text and tool use.

    A failure is Anthropic's `error` object.
    """
    return await generate(http, MessagesBody)


async def count_tokens(http: Request) -> Response:
    """Count the prompt tokens of a `/v1/messages` request, even if they overflow the context."""
    body = await read_body(http, CountTokensBody)
    model = await hold_model(http, body.model)
    reply = CountTokensReply(input_tokens=await run_in_thread(http, lambda: body.count(model)))
    if body.warnings:
        reply["warnings"] = body.warnings
    return JsonResponse(reply)


ROUTES = [
    Endpoint(
        "/v1/messages",
        create_message,
        MessagesBody,
        MessageReply,
        streams=EVENT_STREAM,
        error_format=error_body,
    ),
    Endpoint(
        "/v1/messages/count_tokens",
        count_tokens,
        CountTokensBody,
        CountTokensReply,
        error_format=error_body,
    ),
]
