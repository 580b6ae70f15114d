"""A route that can describe itself, for the OpenAPI document."""

from collections.abc import Awaitable, Callable

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from skipstone.server.body import Body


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
    ) -> None:
        super().__init__(path, handler, methods=[method])
        self.method = method
        self.body = body
        self.streams = streams
