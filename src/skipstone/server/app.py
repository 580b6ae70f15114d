"""The ASGI application."""

from starlette.applications import Starlette
from starlette.types import ASGIApp

from skipstone.server.access import AccessLog
from skipstone.server.errors import HANDLERS
from skipstone.server.guards import guarded
from skipstone.server.routes import chat, completions, health, models, responses
from skipstone.server.served import ServedModels
from skipstone.server.settings import Settings
from skipstone.server.state import State

ROUTES = [
    *chat.ROUTES,
    *completions.ROUTES,
    *responses.ROUTES,
    *models.ROUTES,
    *health.ROUTES,
]


def create_app(served: ServedModels, settings: Settings | None = None) -> ASGIApp:
    state = State(served, settings or Settings())
    routed = Starlette(routes=ROUTES, exception_handlers=HANDLERS)
    return AccessLog(guarded(routed, state.settings), state, {route.path for route in ROUTES})
