"""vLLM's two engines: one that the caller steps, and one that streams to coroutines."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Iterable
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any

from skipstone.compat.vllm._args import EngineArgs
from skipstone.compat.vllm._base import EngineBase, ModelConfig
from skipstone.compat.vllm._inputs import PromptType
from skipstone.compat.vllm._lora import LoRARequest
from skipstone.compat.vllm._outputs import OutputCollector, RequestOutput
from skipstone.compat.vllm._params import RequestOutputKind, SamplingParams
from skipstone.compat.vllm._refusals import one_of, refuse_options
from skipstone.engine.host.stream import Stream
from skipstone.errors import EngineError


@dataclass
class _SteppedRequest:
    stream: Stream
    collector: OutputCollector
    unread: int = 0  # How many events the stream can give without waiting.


class LLMEngine(EngineBase):
    """The model runs ahead on its own thread, and `step` returns its output a token at a time."""

    def __init__(self, engine_args: EngineArgs) -> None:
        super().__init__(engine_args)
        self._requests: dict[int, _SteppedRequest] = {}
        self._arrivals: SimpleQueue[int] = SimpleQueue()  # A request's serial for each event.
        self._ready: set[int] = set()  # The requests with unread events.
        self._failures: deque[EngineError] = deque()

    def add_request(
        self,
        request_id: str,
        prompt: PromptType | None = None,
        params: SamplingParams | None = None,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        inputs: PromptType | None = None,
        sampling_params: SamplingParams | None = None,
        **unsupported: Any,
    ) -> str:
        refuse_options(unsupported)
        serial = next(self._serials)
        collector = self._prepare(
            request_id,
            one_of("prompt", prompt, "inputs", inputs),
            one_of("params", params, "sampling_params", sampling_params),
            priority=priority,
            seed=self._next_seed(),
            lora_request=lora_request,
        )
        stream = self._submit(collector.request, partial(self._arrivals.put, serial))
        self._requests[serial] = _SteppedRequest(stream, collector)
        return request_id

    def step(self) -> list[RequestOutput]:
        """Wait until a request advances, and give an output for each one that has."""
        outputs = []
        if not self._failures:
            self._wait()
            outputs = [out for serial in sorted(self._ready) if (out := self._advance(serial))]
        # A failure waits for the next step rather than cost the other requests their outputs.
        if self._failures and not outputs:
            raise self._failures.popleft()
        return outputs

    def abort_request(self, request_id: str | Iterable[str]) -> None:
        chosen = _ids(request_id)
        for serial, stepped in self._requests.copy().items():
            if stepped.collector.total.request_id in chosen:
                self._drop(serial)

    def get_num_unfinished_requests(self) -> int:
        return len(self._requests) + len(self._failures)

    def has_unfinished_requests(self) -> bool:
        return self.get_num_unfinished_requests() > 0

    def get_tokenizer(self) -> Any:
        return self.tokenizer

    def get_model_config(self) -> ModelConfig:
        return self.model_config

    def add_lora(self, lora_request: LoRARequest) -> bool:
        return bool(self._loras.get(lora_request))

    def remove_lora(self, lora_id: int) -> bool:
        return self._loras.remove(lora_id)

    def list_loras(self) -> set[int]:
        return self._loras.ids()

    def _wait(self) -> None:
        while self._requests and not (self._ready and self._arrivals.empty()):
            if stepped := self._requests.get(serial := self._arrivals.get()):
                stepped.unread += 1
                self._ready.add(serial)

    def _advance(self, serial: int) -> RequestOutput | None:
        stepped = self._requests[serial]
        collector = stepped.collector
        # One delta for each choice, so that a loop sees the same outputs however far behind it is.
        streaming = collector.kind is not RequestOutputKind.FINAL_ONLY
        taken = min(stepped.unread, collector.open_choices) if streaming else stepped.unread
        try:
            for _ in range(taken):
                collector.add(next(stepped.stream))
                stepped.unread -= 1
        except EngineError as error:
            self._failures.append(EngineError(f"Request {collector.total.request_id!r}: {error}"))
            self._drop(serial)
            return None
        if collector.total.finished:
            self._drop(serial)
        elif not stepped.unread:
            self._ready.remove(serial)
        return collector.output()

    def _drop(self, serial: int) -> None:
        self._ready.discard(serial)
        self._requests.pop(serial).stream.close()


@dataclass
class _StreamedRequest:
    request_id: str
    stream: Stream | None = None  # None while the prompt is being read.
    aborted: bool = False


class AsyncLLMEngine(EngineBase):
    """Bound to no event loop, so it may be built before one runs, and used from several."""

    def __init__(self, engine_args: EngineArgs) -> None:
        super().__init__(engine_args)
        self._requests: dict[int, _StreamedRequest] = {}

    async def generate(
        self,
        prompt: PromptType | None = None,
        sampling_params: SamplingParams | None = None,
        request_id: str = "",
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        inputs: PromptType | None = None,
        **unsupported: Any,
    ) -> AsyncGenerator[RequestOutput]:
        """Stream a request's outputs. Closing or cancelling the iterator cancels the request."""
        refuse_options(unsupported)
        serial = next(self._serials)
        streamed = self._requests[serial] = _StreamedRequest(request_id)
        try:
            collector = await asyncio.to_thread(
                self._prepare,
                request_id,
                one_of("prompt", prompt, "inputs", inputs),
                self._default_params() if sampling_params is None else sampling_params,
                priority=priority,
                seed=self._next_seed(),
                lora_request=lora_request,
            )
            with self._submit(collector.request) as stream:
                streamed.stream = stream
                if streamed.aborted:
                    stream.close()
                async for delta in stream:
                    collector.add(delta)
                    if output := collector.output():
                        yield output
            if not collector.total.finished:
                collector.abort()
                if output := collector.output():
                    yield output
        finally:
            del self._requests[serial]

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """End these requests. Each gives one last output, whose finish reason is "abort"."""
        chosen = _ids(request_id)
        for streamed in self._requests.copy().values():
            if streamed.request_id in chosen:
                streamed.aborted = True
                if streamed.stream:
                    streamed.stream.close()

    async def add_lora(self, lora_request: LoRARequest) -> bool:
        return bool(await asyncio.to_thread(self._loras.get, lora_request))

    async def remove_lora(self, lora_id: int) -> bool:
        return self._loras.remove(lora_id)

    async def list_loras(self) -> set[int]:
        return self._loras.ids()

    async def check_health(self) -> None:
        if not self._model.alive:
            raise EngineError("The engine has stopped. Build a new one.")

    async def get_tokenizer(self) -> Any:
        return await asyncio.to_thread(lambda: self.tokenizer)

    async def get_model_config(self) -> ModelConfig:
        return self.model_config


AsyncLLM = AsyncLLMEngine


def _ids(given: str | Iterable[str]) -> set[str]:
    return {given} if isinstance(given, str) else set(given)
