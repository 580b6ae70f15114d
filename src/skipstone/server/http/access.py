"""The outermost layer: every request gets an id, and leaves one line in the log."""

import logging
import time
from collections.abc import Awaitable, Iterable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from skipstone.protocols.openai.errors import error_body
from skipstone.server.http.exchange import Exchange
from skipstone.server.http.routing import Endpoint
from skipstone.server.state import ServerState

logger = logging.getLogger(__name__)

_POLLED = ("/health", "/metrics")  # Their successes are logged only at the debug level.


class AccessLog:
    def __init__(self, app: ASGIApp, state: ServerState, routes: Iterable[Endpoint]) -> None:
        self._app = app
        self._state = state
        self._routes = {route.path: route for route in routes}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route, status = self._routes.get(scope["path"]), 0
        exchange = Exchange(self._state, scope, send, route.error_format if route else error_body)

        def add_request_id(message: Message) -> Awaitable[None]:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", exchange.id.encode())]
            return send(message)

        try:
            with exchange.cleanup:
                await self._app(scope, receive, add_request_id)
        finally:
            self._log(scope, exchange, status)

    def _log(self, scope: Scope, exchange: Exchange, status: int) -> None:
        # Only routes' paths are logged. Any other is the client's text, and might be private.
        path = scope["path"]
        if path not in self._routes:
            path = getattr(scope.get("route"), "path_format", "(unknown)")
        level = logging.DEBUG if path in _POLLED and status == 200 else logging.INFO
        if logger.isEnabledFor(level):
            elapsed_s = time.perf_counter() - exchange.started
            fields = {"id": exchange.id, **exchange.log_fields, "elapsed_s": f"{elapsed_s:.3f}"}
            # Escaped, because a model's name may come from a folder's.
            text = " ".join(f"{key}={ascii(str(value))[1:-1]}" for key, value in fields.items())
            logger.log(level, "%s %s %d %s", scope["method"], path, status, text)
