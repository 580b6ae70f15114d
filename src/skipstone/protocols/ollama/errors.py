"""A failure as Ollama's error object, which is also the last line of a stream that fails."""

from skipstone.protocols.errors import ApiError
from skipstone.protocols.wire import Json


def error_body(error: ApiError) -> Json:
    return {"error": str(error)}
