"""`/health`: whether requests can be answered. It never waits for the engine."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from skipstone.server.errors import ApiError
from skipstone.server.served import ServedModels
from skipstone.server.wire import JsonResponse


async def health(request: Request) -> Response:
    if not all(model.alive for model in ServedModels.of(request).loaded):
        raise ApiError(503, "The engine has stopped. Restart the server; its log has the cause.")
    return JsonResponse({"status": "ok"})


ROUTES = [Route("/health", health, methods=["GET"])]
