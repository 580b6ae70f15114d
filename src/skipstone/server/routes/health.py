"""`/health` and `/metrics`. Neither waits for an engine."""

import asyncio
from importlib import import_module
from typing import Literal, TypedDict

from starlette.requests import Request
from starlette.responses import Response

from skipstone.loaded import LoadedModel
from skipstone.pooling.worker import LoadedPooler
from skipstone.protocols.errors import ApiError
from skipstone.server.http.exchange import Exchange
from skipstone.server.http.responses import JsonResponse
from skipstone.server.http.routing import Endpoint


class StatusReply(TypedDict):
    status: Literal["ok"]


async def health(http: Request) -> Response:
    """Say whether requests can be answered.

    It needs no API key, and is a 503 once the engine of a model that stays loaded has died.
    """
    expiries = Exchange.of(http.scope).state.models.expiries()  # A dead one on demand has none.
    if not all(model.alive for model, _ in expiries):
        raise ApiError(503, "The engine has stopped. Restart the server; its log has the cause.")
    return JsonResponse(StatusReply(status="ok"))


async def metrics(http: Request) -> Response:
    """Give Prometheus's metrics, under vLLM's names."""
    # Too slow to import at start-up, or on the event loop.
    await asyncio.to_thread(import_module, "skipstone.server.metrics.exposition")
    from skipstone.server.metrics.exposition import CONTENT_TYPE, Exposition

    state = Exchange.of(http.scope).state
    loaded = state.models.loaded
    engines = {model.name: model.stats() for model in loaded if isinstance(model, LoadedModel)}
    poolers = {model.name: model.stats() for model in loaded if isinstance(model, LoadedPooler)}
    totals = {name: state.metrics[name] for name in (*engines, *poolers, *state.metrics)}
    return Response(Exposition(totals, engines, poolers).text(), media_type=CONTENT_TYPE)


ROUTES = [
    Endpoint("/health", health, reply=StatusReply),
    Endpoint("/metrics", metrics, media_type="text/plain"),
]
