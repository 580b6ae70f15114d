"""Runs a prepared request on the engine, and gives its updates as one stream."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Generator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from skipstone.chat.parser import ReplyFormat
from skipstone.engine.host.stream import Stream, has_unread, set_result_parser
from skipstone.frontend.errors import rename_fields
from skipstone.frontend.events import PreparedPrompt, Update
from skipstone.frontend.export import Export, Exporter
from skipstone.frontend.reader import ChoiceReader
from skipstone.frontend.request import GenerationOptions
from skipstone.frontend.summary import Summary
from skipstone.loaded import LoadedModel
from skipstone.types import Completion, Delta, Request, Usage

_BACKLOG = 256  # Unread deltas of each choice, at which a throttled request pauses.

# A delta and the position of its prompt; or a prompt's failure, or None for its end.
_Queue: TypeAlias = asyncio.Queue[tuple[int, Delta] | Exception | None]


class UpdateStream(NamedTuple):
    updates: AsyncIterator[Update]
    has_next: Callable[[], bool]  # True only if the next update can be had without waiting.


class Generation:
    """A checked request. Run it once, with `run`, `run_blocking` or `open_stream`."""

    def __init__(
        self,
        model: LoadedModel,
        options: GenerationOptions,
        requests: Sequence[Request],
        prompts: Sequence[PreparedPrompt],
        reply_format: ReplyFormat | None = None,  # Only a chat has one.
        warnings: Sequence[str] = (),
    ) -> None:
        self.model = model
        self.options = options
        self.requests = requests  # The engine's, one for each prompt.
        self.prompts = prompts
        self.warnings = warnings  # What the request asked for and will not get.
        self.lead_s = 0.0  # From the request's arrival to its submission.
        self._reply_format = reply_format
        self._readers: dict[int, ChoiceReader] = {}
        self._usages: list[Usage] = []

    def reseed(self, new_seed: Callable[[], int]) -> None:
        """Take each prompt's seed from `new_seed`, unless the request has its own."""
        if self.options.params.seed is None:
            self.requests = [
                replace(each, params=replace(each.params, seed=new_seed()))
                for each in self.requests
            ]

    def open_stream(self) -> Stream:
        """Run a request of one prompt as the engine's own deltas. A chat's result is parsed."""
        (request,) = self.requests
        stream = self.model.submit(request, checked=True)
        if self._reply_format is not None:
            set_result_parser(stream, self._parse)
        return stream

    def run_blocking(self) -> Generator[Update]:
        """Run the prompts one after another. Closing the generator cancels the request."""
        for position, request in enumerate(self.requests):
            with self.model.submit(request, checked=True) as stream:
                for delta in stream:
                    yield self._read(position, delta)

    @asynccontextmanager
    async def run(
        self,
        *,
        exporter: Exporter | None = None,
        throttled: bool = False,
        arrived_at: float | None = None,
    ) -> AsyncIterator[UpdateStream]:
        """Run the prompts together. However the block ends, whatever is unfinished is cancelled.

        If `throttled`, a request whose reader lags gives up its place in the engine until the
        reader catches up. If the block raises, an exported file is removed. `arrived_at` is a time
        of `time.perf_counter`.
        """
        async with AsyncExitStack() as stack:
            with rename_fields(self.options.field_names):
                export = await Export.start(
                    exporter, self.model, self.requests, self.options.export
                )
            if export:
                stack.push_async_exit(export.finish)
            if arrived_at is not None:
                self.lead_s = time.perf_counter() - arrived_at

            def submit(request: Request) -> Stream:
                backlog = _BACKLOG * request.params.n if throttled else None
                request, rows = export.probe(request) if export else (request, None)
                stream = self.model.submit(request, rows, backlog=backlog, checked=True)
                return stack.enter_context(stream)

            if len(self.requests) == 1:  # The usual case needs no task and no queue.
                stream = submit(self.requests[0])
                yield UpdateStream(self._read_one(stream, export), lambda: has_unread(stream))
                return
            queue: _Queue = asyncio.Queue(len(self.requests))
            for position, request in enumerate(self.requests):
                stack.callback(asyncio.create_task(_pump(position, submit(request), queue)).cancel)
                await asyncio.sleep(0)  # There may be thousands of prompts.
            yield UpdateStream(self._read_many(queue), lambda: False)

    async def _read_one(self, stream: Stream, export: Export | None) -> AsyncIterator[Update]:
        async for delta in stream:
            update = self._read(0, delta)
            if export:
                export.add(delta)
                if update.summary:
                    update.summary.hidden_states_path = await export.save()
            yield update

    async def _read_many(self, queue: _Queue) -> AsyncIterator[Update]:
        running = len(self.requests)
        while running:
            item = await queue.get()
            if item is None:
                running -= 1
            elif isinstance(item, Exception):
                raise item
            else:
                yield self._read(*item)

    def _read(self, position: int, delta: Delta) -> Update:
        index = position * self.requests[position].params.n + delta.index
        reader = self._readers.get(index)
        is_first = reader is None
        if reader is None:
            reader = self._readers[index] = self._new_reader()
        update = Update(index, self.prompts[position], is_first, delta, reader.read(delta))
        if delta.usage is not None:
            self._usages.append(delta.usage)
            if len(self._usages) == len(self.requests):
                reasoning = sum(reader.reasoning_tokens for reader in self._readers.values())
                update.summary = Summary(
                    self.requests, self._usages, lead_s=self.lead_s, reasoning_tokens=reasoning
                )
        return update

    def _parse(self, completion: Completion) -> Completion:
        choices = tuple(self._new_reader().parse(choice) for choice in completion.choices)
        return replace(completion, choices=choices)

    def _new_reader(self) -> ChoiceReader:
        return ChoiceReader(self._reply_format or ReplyFormat(), self.model.tokenizer)


async def _pump(position: int, stream: Stream, queue: _Queue) -> None:
    try:
        async for delta in stream:
            await queue.put((position, delta))
    except Exception as error:
        await queue.put(error)
    else:
        await queue.put(None)
