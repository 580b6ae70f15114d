"""A route that can describe itself, for the OpenAPI document."""

from collections.abc import Awaitable, Callable, Sequence

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from skipstone.protocols.body import Body
from skipstone.protocols.errors import ErrorFormat
from skipstone.protocols.openai.errors import error_body


class Endpoint(Route):
    """The handler's docstring is shown to users: a summary line, and then any details."""

    def __init__(
        self,
        path: str,
        handler: Callable[[Request], Awaitable[Response]],
        body: type[Body] | None = None,
        reply: type = dict,
        *,
        method: str | None = None,  # By default POST if there is a body, and otherwise GET.
        streams: str | None = None,  # The media type of its stream, if it has one.
        query: Sequence[str] = (),
        media_type: str = "application/json",
        error_format: ErrorFormat = error_body,  # Also for what the guards refuse on this path.
    ) -> None:
        self.method = method or ("POST" if body else "GET")
        super().__init__(path, handler, methods=[self.method])
        self.body = body
        self.reply = reply
        self.streams = streams
        self.query = query
        self.media_type = media_type
        self.error_format = error_format
