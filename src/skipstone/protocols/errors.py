"""A failure as every protocol reports it: a status, a message, and the field at fault."""

from collections.abc import Callable, Mapping
from typing import TypeAlias

from skipstone.errors import EngineError, OutOfMemoryError, RequestError, SkipstoneError
from skipstone.export.folder import NoRoomError
from skipstone.text.tokenizer import PromptTooLongError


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
        if isinstance(error, PromptTooLongError):
            failure = ApiError(400, str(error), param=error.param, code="context_length_exceeded")
            failure.__cause__ = error  # For a protocol that words the two lengths in its own way.
            return failure
        if isinstance(error, RequestError):
            return ApiError(400, str(error), param=error.param)
        if isinstance(error, NoRoomError):
            headers = {"Retry-After": "2"}
            return ApiError(507, str(error), code="insufficient_storage", headers=headers)
        if isinstance(error, OutOfMemoryError):
            return ApiError(503, str(error), headers={"Retry-After": "2"})
        if isinstance(error, SkipstoneError):
            return ApiError(503 if isinstance(error, EngineError) else 500, str(error))
        # A bug's own message is for the operator: it may hold anything.
        return ApiError(500, "The server failed on this request. Its log has the cause.")


# Gives the JSON body in which one protocol reports a failure.
ErrorFormat: TypeAlias = Callable[[ApiError], Mapping[str, object]]
