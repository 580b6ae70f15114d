"""The outermost layer: every request gets an id, and leaves one line in the log."""

import logging
import time
from collections.abc import Awaitable, Sequence

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from skipstone.server.http.exchange import Exchange, header
from skipstone.server.http.routing import Endpoint, ErrorFormats
from skipstone.server.state import ServerState

logger = logging.getLogger(__name__)

_POLLED = ("/health", "/metrics")  # Their successes are logged only at the debug level.


class AccessLog:
    def __init__(self, app: ASGIApp, state: ServerState, routes: Sequence[Endpoint]) -> None:
        self._app = app
        self._state = state
        self._paths = {route.path for route in routes}
        self._error_formats = ErrorFormats(routes)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(self._state, scope, send, self._error_formats.of(scope["path"]))
        status = 0

        def add_request_id(message: Message) -> Awaitable[None]:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", exchange.id.encode())]
                if header(scope, b"anthropic-version"):  # Anthropic's clients read this name.
                    message["headers"].append((b"request-id", exchange.id.encode()))
            return send(message)

        try:
            with exchange.cleanup:
                await self._app(scope, receive, add_request_id)
        finally:
            self._log(scope, exchange, status)

    def _log(self, scope: Scope, exchange: Exchange, status: int) -> None:
        # Only routes' paths are logged. Any other is the client's text, and might be private.
        path = scope["path"]
        if path not in self._paths:
            path = getattr(scope.get("route"), "path_format", "(unknown)")
        level = logging.DEBUG if path in _POLLED and status == 200 else logging.INFO
        if logger.isEnabledFor(level):
            elapsed_s = time.perf_counter() - exchange.started
            fields = {"id": exchange.id, **exchange.log_fields, "elapsed_s": f"{elapsed_s:.3f}"}
            # Escaped, because a model's name may come from a folder's.
            text = " ".join(f"{key}={ascii(str(value))[1:-1]}" for key, value in fields.items())
            logger.log(level, "%s %s %d %s", scope["method"], path, status, text)
