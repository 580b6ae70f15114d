"""JSON responses, and the start of a stream."""

import msgspec
from starlette.responses import Response
from starlette.types import Message

_STREAM_HEADERS = (
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx holds the tokens back.
)


def stream_start(media_type: str) -> Message:
    """A new message each time, since middleware may add headers to it."""
    headers = [(b"content-type", f"{media_type}; charset=utf-8".encode()), *_STREAM_HEADERS]
    return {"type": "http.response.start", "status": 200, "headers": headers}


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: object) -> bytes:
        return msgspec.json.encode(content)
