"""The routes of OpenAI's Responses API."""

from starlette.requests import Request
from starlette.responses import Response

from skipstone.protocols.openai.replies import ResponsesReply
from skipstone.protocols.openai.responses import ResponsesBody
from skipstone.protocols.wire import EVENT_STREAM
from skipstone.server.generate import generate
from skipstone.server.http.routing import Endpoint


async def create_response(http: Request) -> Response:
    """Answer a conversation, as items of reasoning, text and function calls.

    Nothing is stored, so `input` holds the whole conversation.
    """
    return await generate(http, ResponsesBody)


ROUTES = [
    Endpoint("/v1/responses", create_response, ResponsesBody, ResponsesReply, streams=EVENT_STREAM),
]
