"""JSON and server-sent events, as they go on the wire."""

from typing import Any, TypeAlias

import msgspec
from starlette.responses import Response

Json: TypeAlias = dict[str, Any]

DONE = b"data: [DONE]\n\n"

# JSON leaves these bare, but clients that use `splitlines` would cut an event at them.
_LINE_ENDS = [(chr(code).encode(), b"\\u%04x" % code) for code in (0x85, 0x2028, 0x2029)]


def event(value: Json) -> bytes:
    data = msgspec.json.encode(value)
    if not data.isascii():
        for character, escape in _LINE_ENDS:
            data = data.replace(character, escape)
    return b"data: %b\n\n" % data


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: object) -> bytes:
        return msgspec.json.encode(content)
