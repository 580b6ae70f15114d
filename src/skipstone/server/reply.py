"""Answering a generating route: streamed or folded, and only while the client listens."""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from skipstone.errors import RequestError, SkipstoneError
from skipstone.loaded import LoadedModel
from skipstone.server.accounting import token_usage
from skipstone.server.chunks import Fold, usage_json
from skipstone.server.events import Event, Events, submitted
from skipstone.server.export import Export, exporting
from skipstone.server.generation import GenerationBody
from skipstone.server.http import wire
from skipstone.server.http.errors import ApiError
from skipstone.server.http.exchange import Exchange, while_connected
from skipstone.server.http.wire import Json
from skipstone.server.tally import Tally, width
from skipstone.types import Delta, Request

logger = logging.getLogger(__name__)

_WRITE_BYTES = 16 * 1024


class BaseReply(Response, ABC):
    """Submits the requests only when it is sent, so that no path leaves them running.

    A subclass gives the framing. Its methods may use `exchange` and `tally`.
    """

    exchange: Exchange
    tally: Tally
    export: Export | None = None

    def __init__(
        self, model: LoadedModel, body: GenerationBody, requests: Sequence[Request]
    ) -> None:
        super().__init__()
        self.__model = model
        self.__requests = requests
        self.__stream = body.stream
        self.__seeded = body.seeded
        self.__failed = False
        self.__silent = True  # Since the heartbeat last looked.

    @abstractmethod
    def frames(self, events: AsyncIterator[Event]) -> AsyncIterator[bytes]:
        """Every byte of a stream that succeeds."""

    @abstractmethod
    async def whole(self, events: AsyncIterator[Event]) -> Json:
        """The reply that is not streamed."""

    @abstractmethod
    def failure(self, error: ApiError) -> bytes:
        """The last bytes of a stream that fails."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.exchange = Exchange.of(scope)
        requests = _admit(self.exchange, self.__requests, self.__seeded)
        self.tally = Tally(self.exchange, self.__model, requests)
        probed = None
        if self.export:
            requests, probed = [self.export.probing(requests[0])], self.export.probed
        try:
            async with submitted(
                self.__model, requests, self.tally.add, throttled=self.__stream, probed=probed
            ) as events:
                if self.__stream:
                    await while_connected(self.__send_stream(events, send), receive)
                else:
                    whole = await while_connected(self.whole(aiter(events)), receive)
                    await wire.JsonResponse(whole)(scope, receive, send)
                if self.export:
                    self.export.delivered = not self.__failed
        except ClientDisconnect:
            if not self.__stream:  # A stream has its status already.
                raise
        except Exception:
            self.__failed = True
            raise
        finally:
            self.tally.close(self.__failed)
            self.exchange.state.tidy_soon()

    async def __send_stream(self, events: Events, send: Send) -> None:
        await send(wire.stream_start())
        unsent, send = bytearray(), self.exchange.send

        async def flush() -> None:
            if unsent:
                body, self.__silent = bytes(unsent), False
                unsent.clear()
                await send({"type": "http.response.body", "body": body, "more_body": True})

        async def flushing() -> AsyncIterator[Event]:
            """Deltas that arrive together, as an accepted draft's do, leave in one write."""
            await flush()
            async for event in events:
                yield event
                if not events.ready() or len(unsent) >= _WRITE_BYTES:
                    await flush()

        heartbeat = asyncio.create_task(self.__beat())
        try:
            async for data in self.frames(flushing()):
                unsent += data
        except Exception as error:  # The status has gone out, so the failure is an event.
            if not isinstance(error, SkipstoneError):
                logger.exception("A stream failed.")
            self.__failed = True
            unsent += self.failure(ApiError.of(error))
        finally:
            heartbeat.cancel()
        await send({"type": "http.response.body", "body": bytes(unsent)})

    async def __beat(self) -> None:
        """A queue, a long prompt or a long tool call outlasts the read timeout of most proxies."""
        beat = {"type": "http.response.body", "body": wire.HEARTBEAT, "more_body": True}
        while True:
            self.__silent = True
            await asyncio.sleep(self.exchange.state.settings.heartbeat_s)
            if self.__silent:
                await self.exchange.send(beat)


def _admit(exchange: Exchange, requests: Sequence[Request], seeded: bool) -> Sequence[Request]:
    state, sequences = (
        exchange.state,
        sum(each.params.beam_width or width(each) for each in requests),
    )
    if sequences > state.settings.max_queue:  # Waiting would not help, so this is no 429.
        raise RequestError(
            f"The request needs {sequences:,} sequences, but the server holds at most "
            f"{state.settings.max_queue:,}. Send fewer prompts, or lower `n`.",
            "n",
        )
    exchange.take(state.sequences, sequences - 1)  # Reading the body took the first.
    if seeded or (seeds := state.seeds) is None:
        return requests
    return [
        replace(request, params=replace(request.params, seed=seeds.getrandbits(64)))
        for request in requests
    ]


class Renderer(Protocol):
    """A route's own shapes. One serves one reply, so it may keep state.

    It may also have `usage_details() -> Json`, whose fields join the reply's `usage`.
    """

    id_prefix: str
    chunk_object: str
    whole_object: str

    def chunks(self, position: int, delta: Delta) -> list[Json]:
        """The chunks, less their envelope, for a delta of the request at `position`.

        A delta with a finish reason ends with the chunk that carries it.
        """

    def whole_choice(self, folded: Json) -> Json:
        """A choice of the unstreamed reply, from the sum of its chunks."""


class Reply(BaseReply):
    """OpenAI's chunks, or their sum."""

    def __init__(
        self,
        model: LoadedModel,
        body: GenerationBody,
        requests: Sequence[Request],
        renderer: Renderer,
        warnings: Sequence[str] = (),
    ) -> None:
        super().__init__(model, body, requests)
        self._name = model.name
        self._exporting = partial(exporting, model, body, requests)
        self._include_usage = body.include_usage
        self._renderer = renderer
        self._warnings = warnings

    async def frames(self, events: AsyncIterator[Event]) -> AsyncIterator[bytes]:
        envelope = self._envelope(self._renderer.chunk_object)
        if self._include_usage:
            envelope["usage"] = None
        async for chunks in self._chunks(events):
            data = b"".join([wire.event(envelope | chunk) for chunk in chunks])
            yield data + wire.DONE if self.tally.done else data

    async def whole(self, events: AsyncIterator[Event]) -> Json:
        envelope, fold = self._envelope(self._renderer.whole_object), Fold()
        async for chunks in self._chunks(events):
            for chunk in chunks:
                fold.add(chunk)
        choices = [self._renderer.whole_choice(choice) for choice in fold.choices]
        return {**envelope, "choices": choices, **fold.fields}

    def failure(self, error: ApiError) -> bytes:
        return wire.event({"error": error.as_json()}) + wire.DONE

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange.of(scope)
        self._id = exchange.reply_id(self._renderer.id_prefix)  # Before any header.
        async with self._exporting(exchange.state.settings.exporter) as self.export:
            await super().__call__(scope, receive, send)

    def _envelope(self, kind: str) -> Json:
        return {"id": self._id, "object": kind, "created": int(time.time()), "model": self._name}

    async def _chunks(self, events: AsyncIterator[Event]) -> AsyncIterator[list[Json]]:
        """Each delta's chunks. Usage appears exactly once, on the very last of them."""
        render = self._renderer.chunks
        async for position, delta in events:
            if delta.prompt_logprobs is None and len(delta.trace or delta.logprobs or ()) < 64:
                chunks = render(position, delta)
            else:  # Up to thousands of entries, which would stall every other stream.
                chunks = await asyncio.to_thread(render, position, delta)
            if self.export:
                self.export.add(delta)
            if delta.usage is not None and self.tally.done:
                if self._include_usage:
                    chunks.append({"choices": []})
                details: Json = getattr(self._renderer, "usage_details", dict)()
                chunks[-1]["usage"] = usage_json(self.tally.usages) | details
                chunks[-1]["mtplx_stats"] = self.tally.mtplx_stats()
                chunks[-1]["token_usage"] = token_usage(self.tally.usages)
                if self._warnings:
                    chunks[-1]["warnings"] = self._warnings
                if self.export:
                    chunks[-1] |= await self.export.save()
            if chunks:
                yield chunks
