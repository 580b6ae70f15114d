"""`/v1/chat/completions/render`: the token ids that a chat would start from."""

from starlette.requests import Request
from starlette.responses import Response

from skipstone.loaded import LoadedModel
from skipstone.server.http.body import read_body
from skipstone.server.http.exchange import hold_model, prepare
from skipstone.server.http.routing import Endpoint
from skipstone.server.http.wire import JsonResponse
from skipstone.server.routes.chat import ChatBody, prompt_ids


async def render_chat(http: Request) -> Response:
    """Give a chat request's prompt as `token_ids`, without answering it.

    The prompt may be longer than the model's context, unless `truncate_prompt_tokens` cuts it.
    """
    body = await read_body(http, ChatBody)
    return await prepare(http, _render, await hold_model(http, body.model), body)


def _render(model: LoadedModel, body: ChatBody) -> Response:
    max_tokens = body.max_completion_tokens or body.max_tokens
    token_ids = body.truncated(prompt_ids(model, body), model, max_tokens)
    return JsonResponse({"model": model.name, "token_ids": token_ids})


ROUTES = [Endpoint("POST", "/v1/chat/completions/render", render_chat, body=ChatBody)]
