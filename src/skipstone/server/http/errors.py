"""Turns every exception into a response, in the error format of the route's protocol."""

from collections.abc import Mapping

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ExceptionHandler, Scope

from skipstone.errors import SkipstoneError
from skipstone.protocols.errors import ApiError
from skipstone.server.http.exchange import Exchange
from skipstone.server.http.responses import JsonResponse


def error_response(scope: Scope, error: ApiError) -> Response:
    return JsonResponse(Exchange.of(scope).error_format(error), error.status, error.headers)


async def _failed(request: Request, error: Exception) -> Response:
    return error_response(request.scope, ApiError.of(error))


async def _crashed(request: Request, error: Exception) -> Response:
    """uvicorn drops the connection after a crash, so warn the client not to reuse it."""
    response = error_response(request.scope, ApiError.of(error))
    response.headers["Connection"] = "close"
    return response


async def _not_routed(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    path, headers = request.scope["path"][:200], error.headers or {}
    routes = request.app.routes
    if error.status_code == 404:
        known = ", ".join(dict.fromkeys(route.path_format for route in routes))
        message = f"There is no route {path}. The routes are {known}."
    elif error.status_code == 405:
        # Each method of a path is a route of its own, and Starlette lists only the first route's.
        same_path = (route for route in routes if route.path == request.scope["route"].path)
        allowed = ", ".join(sorted(method for route in same_path for method in route.methods))
        message = f"{path} does not take {request.method}. Use {allowed}."
        headers = {"Allow": allowed}
    else:
        message = error.detail
    return error_response(request.scope, ApiError(error.status_code, message, headers=headers))


async def _hung_up(request: Request, error: Exception) -> Response:
    return Response(status_code=499)  # Nobody reads it; it keeps a traceback out of the log.


HANDLERS: Mapping[type[Exception], ExceptionHandler] = {
    SkipstoneError: _failed,
    HTTPException: _not_routed,
    ClientDisconnect: _hung_up,
    Exception: _crashed,  # Starlette raises it again afterwards, so that it is logged.
}
