"""The outermost layer: every request gets an id, and leaves one line in the log."""

import logging
import time
from collections.abc import Awaitable, Collection

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from skipstone.server.http.exchange import Exchange
from skipstone.server.state import State

logger = logging.getLogger(__name__)

_POLLED = ("/health", "/metrics")


class AccessLog:
    def __init__(self, app: ASGIApp, state: State, paths: Collection[str]) -> None:
        self._app = app
        self._state = state
        self._paths = paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange, status = Exchange(self._state, scope, send), 0

        def label(message: Message) -> Awaitable[None]:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", exchange.id.encode())]
            return send(message)

        try:
            with exchange.held:
                await self._app(scope, receive, label)
        finally:
            self._log(scope, exchange, status)

    def _log(self, scope: Scope, exchange: Exchange, status: int) -> None:
        # Any other path is the user's text.
        path = scope["path"]
        if path not in self._paths:
            path = getattr(scope.get("route"), "path_format", "(unknown)")
        level = logging.DEBUG if path in _POLLED and status == 200 else logging.INFO
        if logger.isEnabledFor(level):
            elapsed_s = time.perf_counter() - exchange.started
            notes = {"id": exchange.id, **exchange.notes, "elapsed_s": f"{elapsed_s:.3f}"}
            # Escaped, because a model's name may come from a folder's.
            fields = " ".join(f"{key}={ascii(str(value))[1:-1]}" for key, value in notes.items())
            logger.log(level, "%s %s %d %s", scope["method"], path, status, fields)
