"""Listing, loading and unloading models."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated, Any, ClassVar, Literal, NotRequired, TypedDict

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from skipstone.pooling.requests import Task
from skipstone.protocols import wire
from skipstone.protocols.body import Body, doc
from skipstone.protocols.errors import ApiError
from skipstone.protocols.pooling.tasks import ServedModel
from skipstone.protocols.wire import EVENT_STREAM, Json
from skipstone.server.http.body import read_body
from skipstone.server.http.exchange import Exchange, while_connected
from skipstone.server.http.responses import JsonResponse, stream_start
from skipstone.server.http.routing import Endpoint
from skipstone.server.pool.models import ModelPool
from skipstone.server.routes.health import StatusReply

_REPORT_EVERY_S = 0.1
_STAGES = {"Downloading": "download"}  # transformers' chat shows the stage of this name in bytes.


class LoadBody(Body, kw_only=True):
    model: Annotated[str | None, doc("Required: a name from `/v1/models`.")] = None

    EXAMPLE: ClassVar[Mapping[str, Any]] = {"model": "HuggingFaceTB/SmolLM2-360M-Instruct"}


class ModelCard(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    root: str  # An adapter's path, or a model's own name.
    parent: str | None  # An adapter's base.
    max_model_len: int | None
    status: dict[Literal["value"], Literal["loaded", "unloaded"]]
    # What Anthropic's clients read.
    type: Literal["model"]
    display_name: str
    created_at: str
    task: NotRequired[Task]  # Of an embedder or a reranker.
    generates: NotRequired[bool]  # Whether that can generate text too.


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]


async def list_models(http: Request) -> Response:
    """List the models that a request may name. The first is the default."""
    models = Exchange.of(http.scope).state.models
    entries = [await _card(models, *entry) for entry in (await models.listing()).items()]
    return JsonResponse(ModelList(object="list", data=entries))


async def show_model(http: Request) -> Response:
    """Describe one model, without loading it."""
    models, name = Exchange.of(http.scope).state.models, http.path_params["model"]
    slot = await models.find(name)
    return JsonResponse(await _card(models, name or slot.name, slot.ready))


async def load_model(http: Request) -> Response:
    """Load a model, and stream the progress.

    Each event has `model` and a `status`: `loading` (with `stage`, and perhaps `progress`), and at
    last `ready` (with `cached`) or `error` (with `message`).
    """
    body = await read_body(http, LoadBody)
    if not body.model:
        raise ApiError(422, "The request has no `model`, which is required.", param="model")
    return _LoadResponse(Exchange.of(http.scope), body.model)


async def reset(http: Request) -> Response:
    """Unload the models that were loaded on demand. One in use is unloaded when it is idle."""
    await Exchange.of(http.scope).state.models.reset()
    return JsonResponse(StatusReply(status="ok"))


async def _card(models: ModelPool, name: str, model: ServedModel | None) -> ModelCard:
    adapter = models.adapters.get(model.name) if model else None
    card: ModelCard = {
        "id": name,
        "object": "model",
        "created": models.created,
        "owned_by": "skipstone",
        "root": (adapter and adapter.adapter_path) or (model.name if model else name),
        "parent": models.resident.name if adapter and models.resident else None,
        "max_model_len": model.max_model_len if model else None,
        "status": {"value": "loaded" if model else "unloaded"},
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(models.created, UTC).isoformat(),
    }
    kind = await models.kind(model.name if model else name)
    if kind and kind.task != "generate":
        card["task"], card["generates"] = kind.task, kind.also_generates
    return card


class _LoadResponse(Response):
    def __init__(self, exchange: Exchange, name: str) -> None:
        super().__init__()
        self._exchange = exchange
        self._name = name
        # Only the latest progress is kept, so a slow reader queues nothing.
        self._progress: Json | None = {"stage": "config"}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send(stream_start(wire.EVENT_STREAM))
        with suppress(ClientDisconnect):
            try:
                cached = await while_connected(self._load(), receive)
                await self._send_status("ready", {"cached": cached})
            except ApiError as error:  # transformers' chat shows an event's message, not a body's.
                self._exchange.log_fields["ended"] = "error"
                await self._send_status("error", {"message": str(error)})

    async def _load(self) -> bool:
        models = self._exchange.state.models
        slot = await models.find(self._name)
        self._exchange.log_fields["model"] = slot.name
        with models.hold(slot):
            if slot.ready:
                return True
            slot.watchers.append(self._on_progress)
            loading = asyncio.create_task(models.load(slot))
            try:
                while self._progress or not loading.done():
                    if progress := self._progress:
                        self._progress = None
                        await self._send_status("loading", progress)
                    await asyncio.wait([loading], timeout=_REPORT_EVERY_S)
                loading.result()
            finally:
                loading.cancel()
                slot.watchers.remove(self._on_progress)
        return False

    def _on_progress(self, stage: str, done: int, total: int) -> None:
        self._progress = {"stage": _STAGES.get(stage, stage.lower())}
        if total:
            self._progress["progress"] = {"current": done, "total": total}

    async def _send_status(self, status: str, fields: Json) -> None:
        data = wire.event({"status": status, "model": self._name, **fields})
        await self._exchange.send_body(data, last=status != "loading")


ROUTES = [
    Endpoint("/v1/models", list_models, reply=ModelList),
    Endpoint("/v1/models/{model:path}", show_model, reply=ModelCard),
    Endpoint("/load_model", load_model, LoadBody, streams=EVENT_STREAM),
    Endpoint("/reset", reset, reply=StatusReply, method="POST"),
]
