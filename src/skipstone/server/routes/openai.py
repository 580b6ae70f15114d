"""The routes of OpenAI's protocol. protocols/openai has their bodies and renderers."""

from typing import TypedDict

from starlette.requests import Request
from starlette.responses import Response

from skipstone.frontend.prepare import render_prompt
from skipstone.protocols.openai.chat import ChatBody
from skipstone.protocols.openai.completions import CompletionBody
from skipstone.protocols.openai.replies import ChatReply, CompletionReply
from skipstone.protocols.wire import EVENT_STREAM
from skipstone.server.generate import generate
from skipstone.server.http.body import read_body
from skipstone.server.http.exchange import hold_model, run_in_thread
from skipstone.server.http.responses import JsonResponse
from skipstone.server.http.routing import Endpoint


class RenderReply(TypedDict):
    model: str
    token_ids: list[int]


async def create_chat_completion(http: Request) -> Response:
    """Answer a conversation, with reasoning and tool calls apart from the content."""
    return await generate(http, ChatBody)


async def render_chat(http: Request) -> Response:
    """Give a chat request's prompt as `token_ids`, without answering it.

    The prompt may be longer than the model's context, unless `truncate_prompt_tokens` cuts it.
    """
    body = await read_body(http, ChatBody)
    model = await hold_model(http, body.model)

    def render() -> Response:
        token_ids = list(render_prompt(model, body.to_render_request()).token_ids)
        return JsonResponse(RenderReply(model=model.name, token_ids=token_ids))

    return await run_in_thread(http, render)


async def create_completion(http: Request) -> Response:
    """Continue one prompt or several, with no chat template.

    The reply is OpenAI's `text_completion`, with timings in `mtplx_stats`. Prompt `p` has the
    choices from index `p * n`. Without `max_tokens`, each has at most 16 tokens.
    """
    return await generate(http, CompletionBody)


ROUTES = [
    Endpoint(
        "/v1/chat/completions", create_chat_completion, ChatBody, ChatReply, streams=EVENT_STREAM
    ),
    Endpoint("/v1/chat/completions/render", render_chat, ChatBody, RenderReply),
    Endpoint(
        "/v1/completions", create_completion, CompletionBody, CompletionReply, streams=EVENT_STREAM
    ),
]
