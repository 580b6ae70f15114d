"""Timing streamed completions, with next to no CPU, since the client shares the server's cores.

While the replies arrive it only stamps their bytes with the time. Parsing waits until all are in.
"""

import asyncio
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from httptools import HttpParserError, HttpResponseParser

from skipstone.bench.report import BenchError
from skipstone.bench.servers import Address

_TIMEOUT_S = 3600


@dataclass(frozen=True)
class TimedReply:
    sent_at: float
    chunks: list[tuple[float, str]]  # When each piece of text arrived.
    usage: Mapping[str, Any]  # Empty if the server sent none.


class _Recorder(asyncio.Protocol):
    def __init__(self) -> None:
        self.parser = HttpResponseParser(self)
        self.pieces: list[tuple[float, bytes]] = []
        self.done = asyncio.Event()
        self.error: Exception | None = None
        self._now = 0.0

    def data_received(self, data: bytes) -> None:
        self._now = time.perf_counter()
        try:
            self.parser.feed_data(data)
        except HttpParserError as error:
            self.connection_lost(error)

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.done.is_set():
            self.error = exc
            self.done.set()

    def on_body(self, body: bytes) -> None:
        self.pieces.append((self._now, body))

    def on_message_complete(self) -> None:
        self.done.set()


def stream_completions(address: Address, bodies: Sequence[Mapping[str, Any]]) -> list[TimedReply]:
    """Send the requests at the same moment, each on its own connection, and time the replies."""
    try:
        sent_at, recorders = asyncio.run(_exchange(address, [_encode(address, b) for b in bodies]))
    except (OSError, HttpParserError) as error:
        raise address.unreachable(error) from error
    return [_parse(address.label, sent_at, recorder) for recorder in recorders]


def _encode(address: Address, body: Mapping[str, Any]) -> bytes:
    payload = json.dumps({**body, "stream": True, "stream_options": {"include_usage": True}})
    host = f"[{address.host}]" if ":" in address.host else address.host
    return (
        f"POST {address.api}/completions HTTP/1.1\r\nHost: {host}:{address.port}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(payload)}\r\n\r\n{payload}"
    ).encode()


async def _exchange(address: Address, requests: Sequence[bytes]) -> tuple[float, list[_Recorder]]:
    loop = asyncio.get_running_loop()
    transports, recorders = [], []
    try:
        async with asyncio.timeout(_TIMEOUT_S):
            for _ in requests:
                transport, recorder = await loop.create_connection(
                    _Recorder, address.host, address.port, ssl=address.tls or None
                )
                transports.append(transport)
                recorders.append(recorder)
            sent_at = time.perf_counter()
            for transport, request in zip(transports, requests, strict=True):
                transport.write(request)
            for recorder in recorders:
                await recorder.done.wait()
                if recorder.error is not None:
                    raise recorder.error
            return sent_at, recorders
    finally:
        for transport in transports:
            transport.abort()


def _parse(label: str, sent_at: float, recorder: _Recorder) -> TimedReply:
    if (status := recorder.parser.get_status_code()) != 200:
        said = b"".join(piece for _, piece in recorder.pieces)[:500].decode(errors="replace")
        raise BenchError(f"{label} answered with HTTP status {status or 'none'}: {said}")
    chunks = []
    usage: dict[str, Any] = {}
    for arrived_at, data in _events(recorder.pieces):
        try:
            event = json.loads(data)
            if "error" in event:
                raise BenchError(f"{label} failed in mid-stream: {event['error']}")
            usage = dict(event.get("usage") or usage)
            chunks += [(arrived_at, c["text"]) for c in event.get("choices", ()) if c["text"]]
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise BenchError(
                f"{label} sent a chunk that is not OpenAI's: {data[:200]!r}"
            ) from error
    return TimedReply(sent_at, chunks, usage)


def _events(pieces: Sequence[tuple[float, bytes]]) -> Iterator[tuple[float, bytes]]:
    """Each `data:` line, with the time at which its end arrived."""
    rest = b""
    for arrived_at, piece in pieces:
        *lines, rest = (rest + piece).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                yield arrived_at, data
