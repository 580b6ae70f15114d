"""The ASGI application."""

from starlette.applications import Starlette
from starlette.types import ASGIApp

from skipstone.server.http.access import AccessLog
from skipstone.server.http.errors import HANDLERS
from skipstone.server.http.guards import guarded
from skipstone.server.pool.served import ServedModels
from skipstone.server.routes import (
    chat,
    completions,
    docs,
    health,
    models,
    playground,
    render,
    responses,
    tokenize,
)
from skipstone.server.settings import Settings
from skipstone.server.state import State

ROUTES = [
    *chat.ROUTES,
    *render.ROUTES,
    *completions.ROUTES,
    *responses.ROUTES,
    *models.ROUTES,
    *tokenize.ROUTES,
    *health.ROUTES,
    *docs.ROUTES,
    *playground.ROUTES,
]


def create_app(served: ServedModels, settings: Settings) -> ASGIApp:
    state = State(served, settings)
    routed = Starlette(routes=ROUTES, exception_handlers=HANDLERS)
    return AccessLog(guarded(routed, settings), state, {route.path for route in ROUTES})
