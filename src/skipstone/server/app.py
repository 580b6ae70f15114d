"""The ASGI application."""

from starlette.applications import Starlette
from starlette.types import ASGIApp

from skipstone.server.http.access import AccessLog
from skipstone.server.http.errors import HANDLERS
from skipstone.server.http.guards import add_guards
from skipstone.server.pool.models import ModelPool
from skipstone.server.routes import (
    anthropic,
    docs,
    health,
    lora,
    models,
    ollama,
    openai,
    playground,
    pooling,
    responses,
    tokenize,
)
from skipstone.server.settings import ServerSettings
from skipstone.server.state import ServerState

_GROUPS = (
    *(openai, responses, anthropic, ollama, pooling),
    *(models, lora, tokenize, health, docs, playground),
)
ROUTES = [route for group in _GROUPS for route in group.ROUTES]


def create_app(pool: ModelPool, settings: ServerSettings) -> ASGIApp:
    routed = Starlette(routes=ROUTES, exception_handlers=HANDLERS)
    return AccessLog(add_guards(routed, settings), ServerState(pool, settings), ROUTES)
