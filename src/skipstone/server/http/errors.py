"""Every failure as OpenAI's error object."""

from collections.abc import Mapping

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ExceptionHandler

from skipstone.errors import EngineError, RequestError, SkipstoneError
from skipstone.server.http.wire import Json, JsonResponse
from skipstone.text.tokenizer import OverlongError

_KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(SkipstoneError):
    """A failure with the HTTP status and the fields that it is reported with."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code
        self.headers = headers

    @staticmethod
    def of(error: Exception) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, RequestError):
            code = "context_length_exceeded" if isinstance(error, OverlongError) else None
            return ApiError(400, str(error), param=error.param, code=code)
        if isinstance(error, SkipstoneError):
            return ApiError(503 if isinstance(error, EngineError) else 500, str(error))
        # A bug's own message is for the operator: it may hold anything.
        return ApiError(500, "The server failed on this request. Its log has the cause.")

    def as_json(self) -> Json:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _KINDS.get(self.status, usual)
        return {"message": str(self), "type": kind, "param": self.param, "code": self.code}

    def response(self) -> Response:
        # transformers' clients read `detail`.
        body = {"error": self.as_json(), "detail": str(self)}
        return JsonResponse(body, self.status, self.headers)


async def _failed(request: Request, error: Exception) -> Response:
    return ApiError.of(error).response()


async def _crashed(request: Request, error: Exception) -> Response:
    """uvicorn then drops the connection. Unwarned, the client would lose its next request too."""
    response = ApiError.of(error).response()
    response.headers["Connection"] = "close"
    return response


async def _not_routed(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    path, headers = request.scope["path"][:200], error.headers or {}
    if error.status_code == 404:
        known = ", ".join(route.path for route in request.app.routes)
        message = f"There is no route {path}. The routes are {known}."
    elif error.status_code == 405:
        message = f"{path} does not take {request.method}. Use {headers.get('Allow')}."
    else:
        message = error.detail
    return ApiError(error.status_code, message, headers=headers).response()


async def _hung_up(request: Request, error: Exception) -> Response:
    return Response(status_code=499)  # Nobody reads it; it keeps a traceback out of the log.


HANDLERS: Mapping[type[Exception], ExceptionHandler] = {
    SkipstoneError: _failed,
    HTTPException: _not_routed,
    ClientDisconnect: _hung_up,
    Exception: _crashed,  # Starlette raises it again afterwards, so that it is logged.
}
