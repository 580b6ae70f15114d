"""Answering a generating route: streamed or folded, and only while the client listens."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Coroutine, Sequence
from typing import Any, Protocol
from uuid import uuid4

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from skipstone.errors import SkipstoneError
from skipstone.loaded import LoadedModel
from skipstone.server import wire
from skipstone.server.chunks import Fold, usage_json
from skipstone.server.errors import ApiError
from skipstone.server.events import Event, submitted
from skipstone.server.generation import GenerationBody
from skipstone.server.wire import Json
from skipstone.types import Delta, Request, Usage

logger = logging.getLogger(__name__)

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx holds the tokens back.
]


class Renderer(Protocol):
    """A route's own shapes. One serves one reply, so it may keep state."""

    id_prefix: str
    chunk_object: str
    whole_object: str

    def chunks(self, position: int, delta: Delta) -> list[Json]:
        """The chunks, less their envelope, for a delta of the request at `position`.

        A delta with a finish reason ends with the chunk that carries it.
        """

    def whole_choice(self, folded: Json) -> Json:
        """A choice of the unstreamed reply, from the sum of its chunks."""


class Reply(Response):
    """Submits the requests only when it is sent, so that no path leaves them running."""

    def __init__(
        self,
        model: LoadedModel,
        body: GenerationBody,
        requests: Sequence[Request],
        renderer: Renderer,
    ) -> None:
        super().__init__()
        self._model = model
        self._body = body
        self._requests = requests
        self._renderer = renderer
        self._envelope = {
            "id": f"{renderer.id_prefix}-{uuid4().hex}",
            "object": renderer.chunk_object if body.stream else renderer.whole_object,
            "created": int(time.time()),
            "model": model.name,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with submitted(self._model, self._requests) as events:
            if self._body.stream:
                await _while_connected(self._stream(events, send), receive)
            else:
                await _while_connected(self._send_whole(events, scope, receive, send), receive)

    async def _chunks(self, events: AsyncIterator[Event]) -> AsyncIterator[list[Json]]:
        """Each delta's chunks. Usage appears exactly once, on the very last of them."""
        render = self._renderer.chunks
        usages: list[Usage] = []
        async for position, delta in events:
            if delta.prompt_logprobs is None:
                chunks = render(position, delta)
            else:  # Thousands of entries, which would stall every other stream.
                chunks = await asyncio.to_thread(render, position, delta)
            if delta.usage is not None:
                usages.append(delta.usage)
                if len(usages) == len(self._requests):
                    if self._body.include_usage:
                        chunks.append({"choices": []})
                    chunks[-1]["usage"] = usage_json(usages)
            if chunks:
                yield chunks

    async def _stream(self, events: AsyncIterator[Event], send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        envelope = self._envelope | ({"usage": None} if self._body.include_usage else {})
        last = wire.DONE
        try:
            async for chunks in self._chunks(events):
                data = b"".join([wire.event(envelope | chunk) for chunk in chunks])
                await send({"type": "http.response.body", "body": data, "more_body": True})
        except Exception as error:  # The status has gone out, so the failure is an event.
            if not isinstance(error, SkipstoneError):
                logger.exception("A stream failed.")
            last = wire.event({"error": ApiError.of(error).as_json()}) + wire.DONE
        await send({"type": "http.response.body", "body": last})

    async def _send_whole(
        self, events: AsyncIterator[Event], scope: Scope, receive: Receive, send: Send
    ) -> None:
        fold = Fold()
        async for chunks in self._chunks(events):
            for chunk in chunks:
                fold.add(chunk)
        choices = [self._renderer.whole_choice(choice) for choice in fold.choices]
        whole = {**self._envelope, "choices": choices, **fold.fields}
        await wire.JsonResponse(whole)(scope, receive, send)


async def _while_connected(work: Coroutine[Any, Any, None], receive: Receive) -> None:
    """Waiting for a write to fail would miss a client that leaves before its first token."""
    working = asyncio.create_task(work)
    leaving = asyncio.create_task(_disconnect(receive))
    try:
        await asyncio.wait((working, leaving), return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            working.result()
    finally:
        working.cancel()
        leaving.cancel()


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
