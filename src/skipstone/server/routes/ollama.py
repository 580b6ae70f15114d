"""The routes of Ollama's API. protocols/ollama has their bodies and renderer."""

import asyncio
from functools import partial

from starlette.requests import Request
from starlette.responses import Response

from skipstone.protocols import wire
from skipstone.protocols.ollama import models, replies
from skipstone.protocols.ollama.bodies import GenerateBody, OllamaBody, OllamaChatBody
from skipstone.protocols.ollama.errors import error_body
from skipstone.protocols.ollama.renderer import NDJSON
from skipstone.server.generate import respond
from skipstone.server.http.body import read_body
from skipstone.server.http.exchange import Exchange, hold_model
from skipstone.server.http.responses import JsonResponse
from skipstone.server.http.routing import Endpoint


async def ollama_chat(http: Request) -> Response:
    """Answer a conversation in Ollama's format. It streams lines of JSON by default.

    A failure on any of Ollama's routes is an object whose `error` is the message.
    """
    return await _answer(http, await read_body(http, OllamaChatBody))


async def ollama_generate(http: Request) -> Response:
    """Answer or continue one prompt in Ollama's format. It streams lines of JSON by default."""
    return await _answer(http, await read_body(http, GenerateBody))


async def _answer(http: Request, body: OllamaBody) -> Response:
    exchange = Exchange.of(http.scope)
    pool = exchange.state.models
    if body.unloads:
        pooled = await pool.find(body.model)
        name = exchange.log_fields["model"] = pooled.name
        if pooled.entry is None:
            body.warnings.append("`keep_alive` is 0, but this model stays loaded.")
        elif body.is_empty:
            pool.unload_when_idle(pooled)
        else:
            exchange.cleanup.callback(pool.unload_when_idle, pooled)
    elif body.is_empty:
        name = (await hold_model(http, body.model)).name
    if not body.is_empty:
        return await respond(http, body)
    media_type = NDJSON if body.stream else JsonResponse.media_type
    return Response(wire.json_line(body.empty_reply(name)), media_type=media_type)


async def ollama_tags(http: Request) -> Response:
    """List the models that a request may name, in Ollama's format."""
    pool = Exchange.of(http.scope).state.models
    listing = await pool.listing()
    entries = [
        models.listed(name, model, await pool.describe(name), pool.created)
        for name, model in listing.items()
    ]
    return JsonResponse(replies.TagsReply(models=entries))


async def ollama_ps(http: Request) -> Response:
    """List the models that are loaded, in Ollama's format."""
    pool = Exchange.of(http.scope).state.models
    entries = [
        models.running(model.name, model, await pool.describe(model.name), pool.created, expires_s)
        for model, expires_s in pool.expiries()
    ]
    return JsonResponse(replies.PsReply(models=entries))


async def ollama_show(http: Request) -> Response:
    """Give a model's template, context length and capabilities, without loading it."""
    body = await read_body(http, models.ShowBody)
    pool = Exchange.of(http.scope).state.models
    pooled = await pool.find(body.model or body.name)
    preview = await pool.preview(pooled)
    about = await pool.describe(pooled.name)
    reply = await asyncio.to_thread(models.shown, pooled.ready, about, preview, pool.created)
    return JsonResponse(reply)


async def ollama_version(http: Request) -> Response:
    """Give a version of Ollama, for clients that check it before they use a feature."""
    return JsonResponse(replies.VersionReply(version=models.VERSION))


_endpoint = partial(Endpoint, error_format=error_body)

ROUTES = [
    _endpoint("/api/chat", ollama_chat, OllamaChatBody, replies.OllamaChatReply, streams=NDJSON),
    _endpoint(
        "/api/generate", ollama_generate, GenerateBody, replies.GenerateReply, streams=NDJSON
    ),
    _endpoint("/api/tags", ollama_tags, reply=replies.TagsReply),
    _endpoint("/api/show", ollama_show, models.ShowBody, replies.ShowReply),
    _endpoint("/api/ps", ollama_ps, reply=replies.PsReply),
    _endpoint("/api/version", ollama_version, reply=replies.VersionReply),
]
