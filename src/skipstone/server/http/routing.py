"""A route that can describe itself, for the OpenAPI document, and the error format of a path."""

from collections.abc import Awaitable, Callable, Iterable, Sequence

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
        reply: object = dict,  # Its type.
        *,
        name: str | None = None,  # Unique. By default, the handler's.
        method: str | None = None,  # By default POST if there is a body, and otherwise GET.
        streams: str | None = None,  # The media type of its stream, if it has one.
        query: Sequence[str] = (),
        media_type: str = "application/json",
        error_format: ErrorFormat = error_body,  # Also for the guards; see `ErrorFormats`.
    ) -> None:
        self.method = method or ("POST" if body else "GET")
        super().__init__(path, handler, methods=[self.method], name=name)
        self.body = body
        self.reply = reply
        self.streams = streams
        self.query = query
        self.media_type = media_type
        self.error_format = error_format


class ErrorFormats:
    """Finds the format in which a path fails, whether or not it is a route's.

    A path that is no route's, such as `/api/pull`, has the format of the routes that share the most
    leading segments with it. If those differ in format, as under `/v1`, it has OpenAI's.
    """

    def __init__(self, routes: Iterable[Endpoint]) -> None:
        self._by_prefix: dict[tuple[str, ...], ErrorFormat] = {}
        own = {tuple(route.path.split("/")): route.error_format for route in routes}
        for segments, error_format in own.items():
            for length in range(1, len(segments)):
                if self._by_prefix.setdefault(segments[:length], error_format) is not error_format:
                    self._by_prefix[segments[:length]] = error_body
        self._by_prefix |= own
        self._depth = max(map(len, own))

    def of(self, path: str) -> ErrorFormat:
        segments = tuple(path.split("/", self._depth))
        while segments and segments not in self._by_prefix:
            segments = segments[:-1]
        return self._by_prefix.get(segments, error_body)
