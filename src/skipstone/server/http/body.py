"""Receives a request's body, within the limits on its size and its time."""

import asyncio

from starlette.requests import Request

from skipstone.protocols.body import LARGE_BODY_BYTES, BodyT, parse_body
from skipstone.protocols.errors import ApiError
from skipstone.server.http.exchange import Exchange, run_in_thread


async def read_body(request: Request, kind: type[BodyT]) -> BodyT:
    """Any content type will do, because `curl -d` labels its JSON as a form."""
    raw = await _receive(request)
    if len(raw) < LARGE_BODY_BYTES:
        return parse_body(raw, kind)
    return await run_in_thread(request, lambda: parse_body(raw, kind))


async def _receive(request: Request) -> bytes:
    exchange = Exchange.of(request.scope)
    state, settings = exchange.state, exchange.state.settings
    exchange.acquire(state.sequences, 1)  # Before reading, so that a full server reads nothing.
    declared = int(request.headers.get("content-length", 0))
    data, pieces = bytearray(), request.stream()
    exchange.cleanup.callback(lambda: state.body_bytes.release(exchange.body_bytes))
    while max(declared, len(data)) <= settings.max_body_bytes:
        try:
            async with asyncio.timeout(settings.receive_timeout_s):
                piece = await anext(pieces, None)
        except TimeoutError:
            message = f"The body stalled for {settings.receive_timeout_s:g} s. Send it again."
            raise ApiError(408, message, headers={"Connection": "close"}) from None
        if piece is None:
            return bytes(data)
        state.body_bytes.acquire(len(piece))
        exchange.body_bytes += len(piece)
        data += piece
    raise ApiError(
        413,
        f"The body is larger than {settings.max_body_bytes:,} bytes. Split the request, or raise "
        "--max-body-bytes.",
        code="request_too_large",
    )
