"""Saves the hidden states of a request to a file, where the operator has turned that on."""

import asyncio
import logging
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self

from skipstone.engine.events import ProbeRows
from skipstone.errors import RequestError
from skipstone.export import states
from skipstone.export.file import ExportError, HiddenStatesSpec
from skipstone.export.folder import ExportFolder, PendingFile
from skipstone.frontend.request import ExportOptions
from skipstone.loaded import LoadedModel
from skipstone.types import Delta, Probe, Request, SamplingParams

logger = logging.getLogger(__name__)

_WARN_EVERY_S = 60


class Exporter:
    """The folder and the layers that all of a server's exports share."""

    def __init__(self, folder: ExportFolder, layers: Sequence[int] | None = None) -> None:
        self.folder = folder
        self._layers = layers
        # A slow disk must not take the threads that tokenize for everybody else.
        self.writers = ThreadPoolExecutor(2, "skipstone-export")
        self._quiet_until = 0.0

    def spec(self, model: LoadedModel) -> HiddenStatesSpec:
        return HiddenStatesSpec(
            model=model.name,
            quantization=model.info.quantization,
            layers=states.choose_layers(self._layers, model.info.num_layers),
            hidden_size=model.info.hidden_size,
        )

    def on_error(self, error: ExportError | RequestError, options: ExportOptions) -> None:
        """Warn, and raise if the client needs the file. Any other request is still answered."""
        if (now := time.monotonic()) >= self._quiet_until:
            self._quiet_until = now + _WARN_EVERY_S
            logger.warning("Not exporting. %s", error)
        if options.required:
            raise error


class Export:
    """One request's file, from before the request is submitted until its client has the path."""

    def __init__(
        self, exporter: Exporter, model: LoadedModel, request: Request, options: ExportOptions
    ) -> None:
        self._exporter = exporter
        self._model = model
        self._request = request
        self._options = options
        self._spec = exporter.spec(model)
        self._file = PendingFile(exporter.folder)
        self._rows: list[ProbeRows] = []
        self._output: list[int] = []
        self._saved = False

    @classmethod
    async def start(
        cls,
        exporter: Exporter | None,
        model: LoadedModel,
        requests: Sequence[Request],
        options: ExportOptions | None,
    ) -> Self | None:
        """Reserve room for the file; or give None, if these requests export nothing."""
        if options is None:
            return None
        if exporter is None:
            problem = "Start the server with --hidden-states-dir, or leave `export` out."
        elif len(requests) > 1:
            problem = "A reply names one file, so send one prompt a request."
        elif options.include_output and requests[0].params.n > 1:
            problem = "`include_output_tokens` needs a single choice, so leave `n` out."
        else:
            try:
                export = cls(exporter, model, requests[0], options)
                await export._reserve(len(requests[0].prompt))
                return export
            except (ExportError, RequestError) as error:
                exporter.on_error(error, options)
                return None
        if options.explicit:
            raise RequestError(f"Hidden states cannot be exported. {problem}", "export")
        return None

    def probe(self, request: Request) -> tuple[Request, list[ProbeRows]]:
        """The request to submit, and the list to which the engine appends its hidden states."""
        if not self._options.include_output:
            request = states.with_probe(request, self._spec.layers)
        return request, self._rows

    def add(self, delta: Delta) -> None:
        if self._options.include_output:
            self._output += delta.token_ids

    async def save(self) -> str | None:
        """Write the file, once the request has finished, and give its path."""
        prompt, layers = self._request.prompt, self._spec.layers
        token_ids = [*prompt, *self._output[:-1]]  # The last was never fed to the model.
        try:
            if self._options.include_output:
                await self._reserve(len(token_ids))
                await self._prefill(token_ids)
            rows = (states.stack_layers(part, layers) for part in self._rows)
            pieces = self._spec.encode(token_ids, len(prompt), rows)
            await asyncio.wrap_future(self._exporter.writers.submit(self._file.write, pieces))
        except (ExportError, RequestError) as error:
            self._exporter.on_error(error, self._options)
            return None
        self._saved = True
        return str(self._file.path)

    async def finish(self, error_type: type[BaseException] | None, *_: object) -> None:
        """An exit callback. After an error no client knows the path, so the file is removed."""
        if error_type or not self._saved:
            await asyncio.shield(asyncio.to_thread(self._file.discard))

    async def _reserve(self, tokens: int) -> None:
        size_bytes, budget = self._spec.file_bytes(tokens), self._exporter.folder.budget_bytes
        if size_bytes > budget:  # Waiting would not help, so this is not worth a retry.
            raise RequestError(
                f"The hidden states of {tokens:,} tokens take {size_bytes:,} bytes, more than the "
                f"server's whole budget of {budget:,}. Raise --hidden-states-budget."
            )
        await asyncio.to_thread(self._file.reserve, size_bytes)

    async def _prefill(self, token_ids: Sequence[int]) -> None:
        """A prefill of the finished text gives the same hidden states as decoding did.

        That is cheap beside decoding, and leaves drafts, beams and forced tokens out of the export.
        """
        request = Request(
            id="states",
            prompt=token_ids,
            params=SamplingParams(max_tokens=0),
            cache_salt=self._request.cache_salt,
            adapter=self._request.adapter,
            priority=self._request.priority,
            probe=Probe(layers=self._spec.layers),
        )
        await self._model.submit(request, self._rows).aresult()
