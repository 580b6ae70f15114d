"""Timing streamed completions with next to no CPU, since the client shares the server's cores.

Responses are recorded on bare sockets, because httpx does more work for each chunk, and are parsed
by `skipstone.client` once they have ended.
"""

import asyncio
import json
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from httptools import HttpParserError, HttpResponseParser

from skipstone.bench.harness.results import BenchError
from skipstone.bench.harness.servers import ServerAddress
from skipstone.client.errors import APIError, InvalidResponseError
from skipstone.client.response import RawResponse, read_body
from skipstone.client.result import MergedChunks

_TIMEOUT_S = 3600


class TimedReply(NamedTuple):
    sent_at: float
    chunks: list[tuple[float, str]]  # Each piece of text, with its time of arrival.
    usage: Mapping[str, Any]  # Empty if the server sent none.


class _ResponseRecorder(asyncio.Protocol):
    def __init__(self) -> None:
        self.parser = HttpResponseParser(self)
        self.pieces: list[tuple[float, bytes]] = []
        self.ended = asyncio.Future[Exception | None]()  # With the error that ended it, if any.
        self._now = 0.0

    def data_received(self, data: bytes) -> None:
        self._now = time.perf_counter()
        try:
            self.parser.feed_data(data)
        except HttpParserError as error:
            self.connection_lost(error)

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.ended.done():
            self.ended.set_result(exc)

    def on_body(self, body: bytes) -> None:
        self.pieces.append((self._now, body))

    def on_message_complete(self) -> None:
        self.connection_lost(None)


def stream_completions(
    address: ServerAddress, bodies: Sequence[Mapping[str, Any]]
) -> list[TimedReply]:
    """Send the requests at the same moment, each on its own connection, and time the replies."""
    requests = [_encode_request(address, body) for body in bodies]
    try:
        sent_at, recorders = asyncio.run(_send_all(address, requests))
    except (OSError, HttpParserError) as error:
        raise address.unreachable(error) from error
    return [_parse(address.label, sent_at, recorder) for recorder in recorders]


def _encode_request(address: ServerAddress, body: Mapping[str, Any]) -> bytes:
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    payload = json.dumps({"model": address.model_id, **body, **streaming})
    host = f"[{address.host}]" if ":" in address.host else address.host
    return (
        f"POST {address.api}/completions HTTP/1.1\r\nHost: {host}:{address.port}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(payload)}\r\n\r\n{payload}"
    ).encode()


async def _send_all(
    address: ServerAddress, requests: Sequence[bytes]
) -> tuple[float, list[_ResponseRecorder]]:
    loop = asyncio.get_running_loop()
    transports, recorders = [], []
    try:
        async with asyncio.timeout(_TIMEOUT_S):
            for _ in requests:
                transport, recorder = await loop.create_connection(
                    _ResponseRecorder, address.host, address.port, ssl=address.tls or None
                )
                transports.append(transport)
                recorders.append(recorder)
            sent_at = time.perf_counter()
            for transport, request in zip(transports, requests, strict=True):
                transport.write(request)
            for recorder in recorders:
                if error := await recorder.ended:
                    raise error
            return sent_at, recorders
    finally:
        for transport in transports:
            transport.abort()


def _parse(label: str, sent_at: float, recorder: _ResponseRecorder) -> TimedReply:
    raw = RawResponse(sent_at, recorder.parser.get_status_code(), pieces=recorder.pieces)
    try:
        output = MergedChunks(read_body(raw))
    except (APIError, InvalidResponseError) as error:
        raise BenchError(f"{label} cannot be measured. {error}") from error
    return TimedReply(sent_at, output.content, output.usage)
