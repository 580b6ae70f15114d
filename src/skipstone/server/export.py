"""Saving the hidden states of a reply's request, on a server that exports them."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import msgspec

from skipstone.engine.events import ProbeRows
from skipstone.errors import RequestError
from skipstone.export import states
from skipstone.export.file import ExportError, Source
from skipstone.export.folder import ExportFolder, NoRoomError, Slot
from skipstone.loaded import LoadedModel
from skipstone.server.generation import GenerationBody
from skipstone.server.http.errors import ApiError
from skipstone.server.http.wire import Json
from skipstone.types import Delta, Request

logger = logging.getLogger(__name__)

_FIELD = "kv_transfer_params"
_WARN_EVERY_S = 60


class _Options(msgspec.Struct):
    """Any other key is skipped: `hidden_states_path` above all, as no request chooses a path."""

    export_hidden_states: bool | None = None
    include_output_tokens: bool | None = None


class Exporter:
    """A server's export mode."""

    def __init__(self, folder: ExportFolder, layers: Sequence[int] | None = None) -> None:
        self.folder = folder
        self._layers = layers
        # A slow disk must not take the threads that tokenise for everybody else.
        self.disk_lane = ThreadPoolExecutor(2, "skipstone-export")
        self._quiet_until = 0.0

    def source(self, model: LoadedModel) -> Source:
        return Source(
            model=model.name,
            quantization=model.info.quantization,
            layers=states.choose_layers(self._layers, model.info.num_layers),
            hidden_size=model.info.hidden_size,
        )

    def give_up(self, error: ExportError | RequestError, awaited: bool) -> None:
        """Fail a request that came for its states. Any other is still worth answering."""
        if (now := time.monotonic()) >= self._quiet_until:
            self._quiet_until = now + _WARN_EVERY_S
            logger.warning("Not exporting. %s", error)
        if awaited and isinstance(error, NoRoomError):
            headers = {"Retry-After": "2"}
            raise ApiError(507, str(error), code="insufficient_storage", headers=headers) from error
        if awaited:
            raise error


class Export:
    """One request's states, from before it is submitted until its client has the path."""

    def __init__(
        self,
        exporter: Exporter,
        model: LoadedModel,
        request: Request,
        *,
        with_output: bool,
        awaited: bool,
    ) -> None:
        self.probed: list[ProbeRows] = []
        self.delivered = False  # Set it once the reply has been sent, or the file is removed.
        self._exporter = exporter
        self._model = model
        self._source = exporter.source(model)
        self._request = request
        self._output: list[int] | None = [] if with_output else None
        self._awaited = awaited
        self._slot = Slot(exporter.folder)

    def probing(self, request: Request) -> Request:
        return states.probing(request, self._source.layers) if self._output is None else request

    def add(self, delta: Delta) -> None:
        if self._output is not None:
            self._output += delta.token_ids

    async def reserve(self, tokens: int) -> None:
        size_bytes, budget = self._source.file_bytes(tokens), self._exporter.folder.budget_bytes
        if size_bytes > budget:  # Waiting would not help, so this is not worth a retry.
            raise RequestError(
                f"The hidden states of {tokens:,} tokens take {size_bytes:,} bytes, more than the "
                f"server's whole budget of {budget:,}. Raise --hidden-states-budget."
            )
        await asyncio.to_thread(self._slot.reserve, size_bytes)

    async def save(self) -> Json:
        """Write the file, once the request has finished. Gives the fields for the reply."""
        prompt, layers = self._request.prompt, self._source.layers
        token_ids = [*prompt, *(self._output or ())[:-1]]  # The last was never fed to the model.
        try:
            if self._output is not None:
                await self.reserve(len(token_ids))
                await self._read(token_ids)
            rows = (states.stacked(part, layers) for part in self.probed)
            pieces = self._source.encode(token_ids, len(prompt), rows)
            await asyncio.wrap_future(self._exporter.disk_lane.submit(self._slot.write, pieces))
        except (ExportError, RequestError) as error:
            self._exporter.give_up(error, self._awaited)
            return {}
        return {_FIELD: {"hidden_states_path": str(self._slot.path)}}

    async def close(self) -> None:
        if not self.delivered:
            await asyncio.shield(asyncio.to_thread(self._slot.discard))

    async def _read(self, token_ids: Sequence[int]) -> None:
        """A pass over the finished text gives the bits that decoding had.

        That is cheap beside decoding, and leaves drafts, beams and forced tokens out of it.
        """
        salt, priority = self._request.cache_salt, self._request.priority
        request = states.reading(token_ids, self._source.layers, cache_salt=salt, priority=priority)
        await self._model.submit(request, self.probed).aresult()


@asynccontextmanager
async def exporting(
    model: LoadedModel, body: GenerationBody, requests: Sequence[Request], exporter: Exporter | None
) -> AsyncIterator[Export | None]:
    """The reply's export, if it has one. Unless it is `delivered`, it leaves no file."""
    options = _options(body)
    asked = bool(body.kv_transfer_params)
    if options.export_hidden_states is False or not _is_possible(
        exporter, requests, options, asked
    ):
        yield None
        return
    assert exporter is not None
    # Only a client that checks the token ids, or that sends options, reads the path.
    awaited, with_output = asked or body.return_token_ids, bool(options.include_output_tokens)
    export = None
    try:
        export = Export(exporter, model, requests[0], with_output=with_output, awaited=awaited)
        await export.reserve(len(requests[0].prompt))
    except (ExportError, RequestError) as error:
        exporter.give_up(error, awaited)
        export = None
    try:
        yield export
    finally:
        if export is not None:
            await export.close()


def _options(body: GenerationBody) -> _Options:
    try:
        return msgspec.convert(body.kv_transfer_params or {}, _Options)
    except msgspec.ValidationError as error:
        raise RequestError(f"`{_FIELD}` is invalid. {error}.", _FIELD) from None


def _is_possible(
    exporter: Exporter | None, requests: Sequence[Request], options: _Options, asked: bool
) -> bool:
    if exporter is None:
        problem = f"Start the server with --hidden-states-dir, or leave `{_FIELD}` out."
    elif len(requests) > 1:
        problem = "A reply names one file, so send one prompt a request."
    elif options.include_output_tokens and requests[0].params.n > 1:
        problem = "`include_output_tokens` needs a single choice, so leave `n` out."
    else:
        return True
    if asked:
        raise RequestError(f"Hidden states cannot be exported. {problem}", _FIELD)
    return False
