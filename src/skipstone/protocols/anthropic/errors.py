"""A failure as Anthropic's error object, which is also a stream's `error` event."""

from skipstone.protocols.errors import ApiError
from skipstone.protocols.wire import Json
from skipstone.text.tokenizer import PromptTooLongError

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def error_body(error: ApiError) -> Json:
    kind = _TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    message = str(error)
    if isinstance(cause := error.__cause__, PromptTooLongError):
        # Claude Code recognises an overflow by these words. A prompt that exactly fills the
        # context is one token too long, since it leaves no room for a reply.
        most = min(cause.limit, cause.tokens - 1)
        message = f"prompt is too long: {cause.tokens} tokens > {most} maximum. {message}"
    return {"type": "error", "error": {"type": kind, "message": message}}
