"""The ASGI application."""

from starlette.applications import Starlette

from skipstone.server.errors import HANDLERS
from skipstone.server.routes import chat, completions, health, models
from skipstone.server.served import ServedModels

ROUTES = [*chat.ROUTES, *completions.ROUTES, *models.ROUTES, *health.ROUTES]


def create_app(served: ServedModels) -> Starlette:
    app = Starlette(routes=ROUTES, exception_handlers=HANDLERS)
    app.state.models = served
    return app
