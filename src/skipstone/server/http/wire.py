"""JSON and server-sent events, as they go on the wire."""

from typing import Any, TypeAlias

import msgspec
from starlette.responses import Response

Json: TypeAlias = dict[str, Any]

DONE = b"data: [DONE]\n\n"
HEARTBEAT = b": keep-alive\n\n"  # A comment, which readers of events skip.
_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx holds the tokens back.
)

# JSON leaves these bare, but clients that use `splitlines` would cut an event at them.
_LINE_ENDS = [(chr(code).encode(), b"\\u%04x" % code) for code in (0x85, 0x2028, 0x2029)]


def json_line(value: Json) -> bytes:
    data = msgspec.json.encode(value)
    if not data.isascii():
        for character, escape in _LINE_ENDS:
            data = data.replace(character, escape)
    return data + b"\n"


def event(value: Json) -> bytes:
    return b"data: %b\n" % json_line(value)


def stream_start() -> Json:
    """The ASGI message that opens a stream of events. Middleware may add to it."""
    return {"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)}


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: object) -> bytes:
        return msgspec.json.encode(content)
