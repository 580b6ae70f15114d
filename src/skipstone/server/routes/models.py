"""What a request may name as its `model`, and loading and unloading those models."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, ClassVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from skipstone.loaded import LoadedModel
from skipstone.server.http import wire
from skipstone.server.http.body import Body, doc, read_body
from skipstone.server.http.errors import ApiError
from skipstone.server.http.exchange import Exchange, while_connected
from skipstone.server.http.routing import Endpoint
from skipstone.server.http.wire import Json, JsonResponse
from skipstone.server.pool.served import ServedModels

_REPORT_EVERY_S = 0.1
_STAGES = {"Downloading": "download"}  # transformers' chat shows the stage of this name in bytes.


class LoadBody(Body, kw_only=True):
    model: Annotated[str | None, doc("Required: a name from `/v1/models`.")] = None

    EXAMPLE: ClassVar[Mapping[str, Any]] = {"model": "HuggingFaceTB/SmolLM2-360M-Instruct"}


async def list_models(http: Request) -> Response:
    """List the models that a request may name. The first is the default."""
    models = Exchange.of(http.scope).state.models
    entries = [_entry(models, name, model) for name, model in (await models.listing()).items()]
    return JsonResponse({"object": "list", "data": entries})


async def show_model(http: Request) -> Response:
    """Describe one model, without loading it."""
    models, name = Exchange.of(http.scope).state.models, http.path_params["model"]
    slot = await models.find(name)
    return JsonResponse(_entry(models, name or slot.name, slot.ready))


async def load_model(http: Request) -> Response:
    """Load a model, and stream the progress.

    Each event has `model` and a `status`: `loading` (with `stage`, and perhaps `progress`), and at
    last `ready` (with `cached`) or `error` (with `message`).
    """
    body = await read_body(http, LoadBody)
    if not body.model:
        raise ApiError(422, "The request has no `model`, which is required.", param="model")
    return _Loading(Exchange.of(http.scope), body.model)


async def reset(http: Request) -> Response:
    """Unload the models that were loaded on demand. One that is in use goes when it is free."""
    await Exchange.of(http.scope).state.models.reset()
    return JsonResponse({"status": "ok"})


def _entry(models: ServedModels, name: str, model: LoadedModel | None) -> Json:
    return {
        "id": name,
        "object": "model",
        "created": models.created,
        "owned_by": "skipstone",
        "max_model_len": model.max_model_len if model else None,
        "status": {"value": "loaded" if model else "unloaded"},
    }


class _Loading(Response):
    def __init__(self, exchange: Exchange, name: str) -> None:
        super().__init__()
        self._exchange = exchange
        self._name = name
        # Only the latest news is kept, so a slow reader queues nothing.
        self._news: Json | None = {"stage": "config"}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send(wire.stream_start())
        with suppress(ClientDisconnect):
            try:
                cached = await while_connected(self._load(), receive)
                await self._say("ready", {"cached": cached})
            except ApiError as error:  # transformers' chat shows an event's message, not a body's.
                self._exchange.notes["ended"] = "error"
                await self._say("error", {"message": str(error)})

    async def _load(self) -> bool:
        models = self._exchange.state.models
        slot = await models.find(self._name)
        self._exchange.notes["model"] = slot.name
        with models.held(slot):
            if slot.ready:
                return True
            slot.watchers.append(self._note)
            loading = asyncio.create_task(models.load(slot))
            try:
                while self._news or not loading.done():
                    if news := self._news:
                        self._news = None
                        await self._say("loading", news)
                    await asyncio.wait([loading], timeout=_REPORT_EVERY_S)
                loading.result()
            finally:
                loading.cancel()
                slot.watchers.remove(self._note)
        return False

    def _note(self, stage: str, done: int, total: int) -> None:
        self._news = {"stage": _STAGES.get(stage, stage.lower())}
        if total:
            self._news["progress"] = {"current": done, "total": total}

    async def _say(self, status: str, fields: Json) -> None:
        data = wire.event({"status": status, "model": self._name, **fields})
        more = status == "loading"
        await self._exchange.send({"type": "http.response.body", "body": data, "more_body": more})


ROUTES = [
    Endpoint("GET", "/v1/models", list_models),
    Endpoint("GET", "/v1/models/{model:path}", show_model),
    Endpoint("POST", "/load_model", load_model, body=LoadBody, streams=True),
    Endpoint("POST", "/reset", reset),
]
