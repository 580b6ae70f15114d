"""A route that can describe itself, for the OpenAPI document."""

from collections.abc import Awaitable, Callable, Sequence

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from skipstone.server.http.body import Body


class Endpoint(Route):
    """The handler's docstring is shown to users: a summary line, and then any details."""

    def __init__(
        self,
        method: str,
        path: str,
        handler: Callable[[Request], Awaitable[Response]],
        *,
        body: type[Body] | None = None,
        streams: bool = False,
        query: Sequence[str] = (),
        media_type: str = "application/json",
    ) -> None:
        super().__init__(path, handler, methods=[method])
        self.method = method
        self.body = body
        self.streams = streams
        self.query = query
        self.media_type = media_type
