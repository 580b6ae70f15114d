"""A failure as OpenAI's error object."""

from skipstone.protocols.errors import ApiError
from skipstone.protocols.openai.replies import ErrorDetails, ErrorReply

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def error_details(error: ApiError) -> ErrorDetails:
    kind = _TYPES.get(
        error.status, "server_error" if error.status >= 500 else "invalid_request_error"
    )
    return {"message": str(error), "type": kind, "param": error.param, "code": error.code}


def error_body(error: ApiError) -> ErrorReply:
    return {"error": error_details(error), "detail": str(error)}  # transformers reads `detail`.
