"""The Python API."""

import asyncio
import contextlib
import dataclasses
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeAlias, overload

from skipstone.adapted import AdapterCache, load_adapter
from skipstone.backends.protocol import Floats
from skipstone.checkpoint.hub import fetch_adapter
from skipstone.engine.events import ProbeRows
from skipstone.engine.host.stream import Stream, bind_callback_loop
from skipstone.engine.params import check_token_ids
from skipstone.errors import ConfigError, RequestError
from skipstone.export.states import choose_layers, concat_states, with_probe
from skipstone.frontend.generation import Generation
from skipstone.frontend.keywords import chat_requests, completion_requests
from skipstone.frontend.prepare import prepare
from skipstone.frontend.request import ChatRequest, CompletionRequest
from skipstone.load_options import BackendName, Device
from skipstone.loaded import load_model
from skipstone.progress import terminal_progress
from skipstone.types import (
    Adapter,
    Completion,
    KVCacheDtype,
    Progress,
    Quantization,
    SamplingParams,
)

logger = logging.getLogger("skipstone")

Prompt: TypeAlias = str | Sequence[int]
Messages: TypeAlias = Sequence[Mapping[str, Any]]


@dataclasses.dataclass(frozen=True)
class _Batch:
    generations: list[Generation]
    many: bool  # Whether the caller gave a list, and so expects one.


class LLM:
    """A model, loaded and ready. Calls from any threads and tasks are batched together.

    Methods that generate take a `SamplingParams`, its fields as keywords, or both; the keywords
    win. They also take `cache_salt`, `priority`, and `adapter`: a LoRA adapter's folder or Hub
    name. Chats also take `tools`, `tool_choice`, `parallel_tool_calls`, `thinking_token_budget`
    and `chat_template_kwargs`.
    """

    def __init__(
        self,
        model: str | Path,
        *,
        backend: BackendName = "auto",
        device: Device = "cpu",
        trust_remote_code: bool = False,
        quantization: Quantization | None = None,
        threads: int | None = None,
        max_model_len: int | None = None,
        kv_cache_bytes: int | None = None,
        kv_cache_tokens: int | None = None,
        kv_cache_dtype: KVCacheDtype = "auto",
        prefix_cache: bool = True,
        prefix_cache_dir: str | Path | None = None,
        prefix_cache_dir_size: int | None = None,
        speculate: str | Path = "auto",
        progress: bool | Progress = True,
    ) -> None:
        """Load `model`, a Hub name or a folder.

        `backend` "auto" is the native back end where it can run the model, and otherwise PyTorch.
        `trust_remote_code` lets PyTorch run the Python files that come with the model.
        `quantization` is by default q8 on the native back end; PyTorch has none.
        `prefix_cache_dir` keeps cached prompts on disk too, in `prefix_cache_dir_size` bytes.
        `speculate` is "auto", "off", or a drafter's Hub name or folder. It changes only the speed.
        `progress` shows downloading and packing: on the terminal, not at all, or to a function.
        """
        if not (isinstance(progress, bool) or callable(progress)):
            raise ConfigError(f"`progress` must be True, False or a function, not {progress!r}.")
        with contextlib.ExitStack() as stack:
            report = stack.enter_context(terminal_progress()) if progress is True else progress
            self._model = load_model(
                model,
                backend=backend,
                device=device,
                trust_remote_code=trust_remote_code,
                quantization=quantization,
                threads=threads,
                max_model_len=max_model_len,
                kv_cache_bytes=kv_cache_bytes,
                kv_cache_tokens=kv_cache_tokens,
                kv_cache_dtype=kv_cache_dtype,
                prefix_cache=prefix_cache,
                prefix_cache_dir=prefix_cache_dir,
                prefix_cache_dir_size=prefix_cache_dir_size,
                speculate=speculate,
                progress=report or None,
            )
        self._adapters = AdapterCache()

    @property
    def max_model_len(self) -> int:
        """The most tokens that a prompt and its reply may have together."""
        return self._model.max_model_len

    def tokenize(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The token ids that `generate` would make of `text`."""
        if not isinstance(text, str):
            raise RequestError(f"`text` must be a string, not {type(text).__name__}.", "text")
        return self._model.tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def detokenize(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        ids = check_token_ids("token_ids", token_ids, self._model.vocab_size)
        return self._model.tokenizer.decode(ids, skip_special_tokens=skip_special_tokens)

    @overload
    def generate(
        self, prompt: Prompt, params: SamplingParams | None = None, **options: Any
    ) -> Completion: ...
    @overload
    def generate(
        self, prompt: Sequence[Prompt], params: SamplingParams | None = None, **options: Any
    ) -> list[Completion]: ...
    def generate(self, prompt: Any, params: SamplingParams | None = None, **options: Any) -> Any:
        """Continue a prompt, given as text or token ids; or a list of them, in one batch."""
        return self._run(self._prompts(prompt, params, options))

    @overload
    def chat(
        self, messages: Messages, params: SamplingParams | None = None, **options: Any
    ) -> Completion: ...
    @overload
    def chat(
        self, messages: Sequence[Messages], params: SamplingParams | None = None, **options: Any
    ) -> list[Completion]: ...
    def chat(self, messages: Any, params: SamplingParams | None = None, **options: Any) -> Any:
        """Answer a conversation in OpenAI's form; or a list of them, in one batch.

        Each choice has the reply's `content`, `reasoning` and `tool_calls`, parsed from its `text`.
        """
        return self._run(self._chats(messages, params, options))

    @overload
    async def agenerate(
        self, prompt: Prompt, params: SamplingParams | None = None, **options: Any
    ) -> Completion: ...
    @overload
    async def agenerate(
        self, prompt: Sequence[Prompt], params: SamplingParams | None = None, **options: Any
    ) -> list[Completion]: ...
    async def agenerate(
        self, prompt: Any, params: SamplingParams | None = None, **options: Any
    ) -> Any:
        """`generate`, without blocking the event loop. Cancelling it cancels its requests."""
        return await self._arun(await asyncio.to_thread(self._prompts, prompt, params, options))

    @overload
    async def achat(
        self, messages: Messages, params: SamplingParams | None = None, **options: Any
    ) -> Completion: ...
    @overload
    async def achat(
        self, messages: Sequence[Messages], params: SamplingParams | None = None, **options: Any
    ) -> list[Completion]: ...
    async def achat(
        self, messages: Any, params: SamplingParams | None = None, **options: Any
    ) -> Any:
        """`chat`, without blocking the event loop. Cancelling it cancels its requests."""
        return await self._arun(await asyncio.to_thread(self._chats, messages, params, options))

    def stream(
        self, prompt: Prompt, params: SamplingParams | None = None, **options: Any
    ) -> Stream:
        """Start on one prompt. Read the reply with `for` or `async for`."""
        return self._stream(self._prompts(prompt, params, options), "prompt")

    def stream_chat(
        self, messages: Messages, params: SamplingParams | None = None, **options: Any
    ) -> Stream:
        """Start on one conversation. Read the reply with `for` or `async for`."""
        return self._stream(self._chats(messages, params, options), "messages")

    @overload
    def hidden_states(  # type: ignore[overload-overlap]  # A string is a list of strings too.
        self,
        prompt: Prompt,
        layers: Sequence[int] | None = None,
        *,
        adapter: str | Path | None = None,
    ) -> Floats: ...
    @overload
    def hidden_states(
        self,
        prompt: Sequence[Prompt],
        layers: Sequence[int] | None = None,
        *,
        adapter: str | Path | None = None,
    ) -> list[Floats]: ...
    def hidden_states(
        self, prompt: Any, layers: Sequence[int] | None = None, *, adapter: str | Path | None = None
    ) -> Any:
        """A prompt's residual stream, as float32 [tokens, layers, hidden]; or a list of prompts'.

        Id i is the input of layer i, and N the last layer's output before the final norm. The
        default is EAGLE-3's: 2, N // 2, N - 3 and N.
        """
        chosen = choose_layers(layers, self._model.info.num_layers)
        batch = self._prompts(prompt, None, {"max_tokens": 0, "adapter": adapter})
        probed: list[list[ProbeRows]] = [[] for _ in batch.generations]
        with contextlib.ExitStack() as stack:
            streams = [
                stack.enter_context(self._model.submit(with_probe(each.requests[0], chosen), parts))
                for each, parts in zip(batch.generations, probed, strict=True)
            ]
            arrays = []
            for stream, parts in zip(streams, probed, strict=True):
                stream.result()
                arrays.append(concat_states(parts, chosen))
                parts.clear()
        return arrays if batch.many else arrays[0]

    def close(self) -> None:
        """Fail the requests in flight, stop the threads and release the memory."""
        self._model.close()
        self._adapters = AdapterCache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _prompts(self, prompt: Any, params: Any, keywords: dict[str, Any]) -> _Batch:
        return self._prepare(*completion_requests(prompt, params, keywords, self._adapter))

    def _chats(self, messages: Any, params: Any, keywords: dict[str, Any]) -> _Batch:
        return self._prepare(*chat_requests(messages, params, keywords, self._adapter))

    def _adapter(self, source: object) -> Adapter:
        """It is read at its first use, and again whenever its files have changed."""
        if not isinstance(source, str | Path):
            raise RequestError(
                f"`adapter` must be a folder or a Hub name, not {source!r:.80}.", "adapter"
            )
        files = fetch_adapter(source)
        return self._adapters.get(files, files.stamp(), lambda: load_adapter(self._model, source))

    def _prepare(self, requests: Sequence[ChatRequest | CompletionRequest], many: bool) -> _Batch:
        """Check every request before any starts, so that a bad one wastes no work."""
        generations = []
        for index, request in enumerate(requests):
            try:
                generations.append(prepare(self._model, request))
            except RequestError as error:
                if many and error.param in ("prompt", "messages"):
                    raise RequestError(f"In item {index}: {error}", error.param) from None
                raise
        for warning in dict.fromkeys(text for each in generations for text in each.warnings):
            logger.warning("%s", warning)
        return _Batch(generations, many)

    @contextlib.contextmanager
    def _started(self, batch: _Batch) -> Iterator[list[Stream]]:
        """All of a batch's streams; an error or an interrupt cancels those still running."""
        with contextlib.ExitStack() as stack:
            yield [stack.enter_context(each.open_stream()) for each in batch.generations]

    def _run(self, batch: _Batch) -> Completion | list[Completion]:
        with self._started(batch) as streams:
            for stream in streams:
                bind_callback_loop(stream, None)
            results = [stream.result() for stream in streams]
        return results if batch.many else results[0]

    async def _arun(self, batch: _Batch) -> Completion | list[Completion]:
        with self._started(batch) as streams:
            for stream in streams:
                bind_callback_loop(stream, asyncio.get_running_loop())
            results = [await stream.aresult() for stream in streams]
        return results if batch.many else results[0]

    def _stream(self, batch: _Batch, param: str) -> Stream:
        if batch.many:
            raise RequestError("A stream has one prompt. Open several: they run together.", param)
        return batch.generations[0].open_stream()
