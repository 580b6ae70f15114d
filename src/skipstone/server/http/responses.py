"""JSON responses, and the start of a stream of server-sent events."""

import msgspec
from starlette.responses import Response
from starlette.types import Message

_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx holds the tokens back.
)


def stream_start() -> Message:
    """A new message each time, since middleware may add headers to it."""
    return {"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)}


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: object) -> bytes:
        return msgspec.json.encode(content)
