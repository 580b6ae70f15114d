"""The routes of Ollama's API. protocols/ollama has their bodies and renderer."""

import asyncio
from functools import partial

from starlette.requests import Request
from starlette.responses import Response

from skipstone.load_options import ModelTask
from skipstone.protocols import wire
from skipstone.protocols.ollama import embed, models, replies
from skipstone.protocols.ollama.bodies import GenerateBody, OllamaBody, OllamaChatBody
from skipstone.protocols.ollama.errors import error_body
from skipstone.protocols.ollama.keep_alive import is_zero
from skipstone.protocols.ollama.renderer import NDJSON
from skipstone.server.embed import answer_with_pooler
from skipstone.server.generate import respond
from skipstone.server.http.body import read_body
from skipstone.server.http.exchange import Exchange, hold_any
from skipstone.server.http.responses import JsonResponse
from skipstone.server.http.routing import Endpoint
from skipstone.server.pool.choice import choose


async def ollama_chat(http: Request) -> Response:
    """Answer a conversation in Ollama's format. It streams lines of JSON by default.

    A failure on any of Ollama's routes is an object whose `error` is the message.
    """
    return await _answer(http, await read_body(http, OllamaChatBody))


async def ollama_generate(http: Request) -> Response:
    """Answer or continue one prompt in Ollama's format. It streams lines of JSON by default."""
    return await _answer(http, await read_body(http, GenerateBody))


async def _answer(http: Request, body: OllamaBody) -> Response:
    # `ollama stop` and the like load and unload any kind of model with an empty request.
    task: ModelTask | None = None if body.is_empty and body.model else "generate"
    if body.unloads:
        name = await _unload(http, body, task, now=body.is_empty)
    elif body.is_empty:
        name = (await hold_any(http, body.model, task)).name
    if not body.is_empty:
        return await respond(http, body)
    media_type = NDJSON if body.stream else JsonResponse.media_type
    return Response(wire.json_line(body.empty_reply(name)), media_type=media_type)


async def ollama_embed(http: Request) -> Response:
    """Give a vector of length 1 for each text. By default, a text that is too long is cut."""
    return await _embed(http, await read_body(http, embed.OllamaEmbedBody))


async def ollama_embeddings(http: Request) -> Response:
    """Give one text's vector, in Ollama's older format. A text that is too long is an error."""
    return await _embed(http, await read_body(http, embed.LegacyEmbedBody))


async def _embed(http: Request, body: embed.OllamaPoolingBody) -> Response:
    if is_zero(body.keep_alive):
        await _unload(http, body, "embed", now=False)
    return await answer_with_pooler(http, body)


async def _unload(
    http: Request, body: OllamaBody | embed.OllamaPoolingBody, task: ModelTask | None, *, now: bool
) -> str:
    """Unload the request's model, `now` or after the request, and give its name."""
    exchange = Exchange.of(http.scope)
    pool = exchange.state.models
    slot = await choose(pool, body.model, task)
    exchange.log_fields["model"] = slot.name
    if slot.entry is None:
        body.warnings.append("`keep_alive` is 0, but this model stays loaded.")
    elif now:
        pool.unload_when_idle(slot)
    else:
        exchange.cleanup.callback(pool.unload_when_idle, slot)
    return slot.name


async def ollama_tags(http: Request) -> Response:
    """List the models that a request may name, in Ollama's format."""
    pool = Exchange.of(http.scope).state.models
    entries = [
        models.listed(name, model, await pool.describe(name), pool.created, await pool.kind(name))
        for name, model in (await pool.listing()).items()
    ]
    return JsonResponse(replies.TagsReply(models=entries))


async def ollama_ps(http: Request) -> Response:
    """List the models that are loaded, in Ollama's format."""
    pool = Exchange.of(http.scope).state.models
    entries = {}  # By name, since a model that both generates and embeds is loaded twice.
    for model, expires_s in pool.expiries():
        about, kind = await pool.describe(model.name), await pool.kind(model.name)
        entries[model.name] = models.running(model, about, pool.created, expires_s, kind)
    return JsonResponse(replies.PsReply(models=[*entries.values()]))


async def ollama_show(http: Request) -> Response:
    """Give a model's template, context length and capabilities, without loading it."""
    body = await read_body(http, models.ShowBody)
    pool = Exchange.of(http.scope).state.models
    slot = await pool.find(body.model or body.name)
    about, kind = await pool.describe(slot.name), await pool.kind(slot.name)
    preview = await pool.preview(slot.add_generator() if kind and kind.also_generates else slot)
    reply = await asyncio.to_thread(models.shown, slot.ready, about, preview, pool.created, kind)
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
    _endpoint("/api/embed", ollama_embed, embed.OllamaEmbedBody, embed.OllamaEmbedReply),
    _endpoint("/api/embeddings", ollama_embeddings, embed.LegacyEmbedBody, embed.LegacyEmbedReply),
    _endpoint("/api/tags", ollama_tags, reply=replies.TagsReply),
    _endpoint("/api/show", ollama_show, models.ShowBody, replies.ShowReply),
    _endpoint("/api/ps", ollama_ps, reply=replies.PsReply),
    _endpoint("/api/version", ollama_version, reply=replies.VersionReply),
]
