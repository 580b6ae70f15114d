"""JSON and server-sent events, as they go on the wire."""

from typing import Any, TypeAlias

from pydantic_core import to_json
from starlette.responses import Response

Json: TypeAlias = dict[str, Any]

DONE = b"data: [DONE]\n\n"


def encode(value: object) -> bytes:
    # ASCII only, because clients that use `splitlines` would cut an event at U+0085 or U+2028.
    return to_json(value, ensure_ascii=True, inf_nan_mode="null")


def event(value: Json) -> bytes:
    return b"data: %b\n\n" % encode(value)


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: object) -> bytes:
        return encode(content)
