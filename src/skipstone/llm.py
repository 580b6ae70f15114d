"""The Python API."""

import asyncio
import contextlib
import dataclasses
import logging
import threading
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeAlias, overload

from skipstone.adapted import AdapterCache, load_adapter
from skipstone.backends.protocol import Floats
from skipstone.checkpoint.hub import fetch_adapter
from skipstone.engine.checks import check_token_ids
from skipstone.engine.events import ProbeRows
from skipstone.engine.host.stream import Stream, bind_callback_loop
from skipstone.errors import ConfigError, EngineError, RequestError
from skipstone.export.states import choose_layers, concat_states, with_probe
from skipstone.frontend.generation import Generation
from skipstone.frontend.keywords import chat_requests, completion_requests
from skipstone.frontend.prepare import prepare_all
from skipstone.frontend.request import ChatRequest, CompletionRequest
from skipstone.load_options import BackendName, Device, LoadOptions, TaskOption
from skipstone.loaded import LoadedModel, load_model
from skipstone.pooling.arguments import embed_request, score_request
from skipstone.pooling.choice import PoolerChoice
from skipstone.pooling.requests import EmbedRequest, ScoreRequest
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
        task: TaskOption = "auto",
        backend: BackendName = "auto",
        device: Device = "cpu",
        gpu_memory_utilization: float = 0.9,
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
        language_model_only: bool = False,
        allowed_media_domains: Sequence[str] | None = None,
        allowed_local_media_path: str | Path | None = None,
        limit_mm_per_prompt: Mapping[str, int] | None = None,
        max_image_tokens: int | None = None,
        progress: bool | Progress = True,
    ) -> None:
        """Load `model`, a Hub name or a folder.

        `task` is "generate", "embed" or "score", for a model whose files do not say what it is.
        `backend` "auto" is the native back end where it can run the model, and otherwise PyTorch.
        `device` "cuda" is an NVIDIA GPU, of whose memory it takes `gpu_memory_utilization`.
        `trust_remote_code` lets PyTorch run the Python files that come with the model.
        `quantization` is by default q8 on the native back end; PyTorch has none.
        `prefix_cache_dir` keeps cached prompts on disk too, in `prefix_cache_dir_size` bytes.
        `speculate` is "auto", "off", or a drafter's Hub name or folder. It changes only the speed.
        `language_model_only` leaves out a vision tower, so that the model reads no images.
        `allowed_media_domains` and `allowed_local_media_path` are the hosts and the folder that an
        image's URL may name. `limit_mm_per_prompt` limits a chat's images, as in {"image": 4}.
        `max_image_tokens` scales down an image that would take more.
        `progress` shows downloading and packing: on the terminal, not at all, or to a function.
        """
        if not (isinstance(progress, bool) or callable(progress)):
            raise ConfigError(f"`progress` must be True, False or a function, not {progress!r}.")
        options = LoadOptions(
            task=task,
            backend=backend,
            device=device,
            gpu_memory_utilization=gpu_memory_utilization,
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
            language_model_only=language_model_only,
            allowed_media_domains=allowed_media_domains,
            allowed_local_media_path=allowed_local_media_path,
            limit_mm_per_prompt=limit_mm_per_prompt,
            max_image_tokens=max_image_tokens,
        )
        self._load_generator = partial(load_model, model, **vars(options))
        self._generator: LoadedModel | None = None
        self._generator_lock = threading.Lock()
        with contextlib.ExitStack() as stack:
            report = stack.enter_context(terminal_progress()) if progress is True else progress
            self._pooling = PoolerChoice(model, options, report or None)
            self._loaded = self._pooling.pooler or self._start_generator(report or None)
        self._adapters = AdapterCache()

    @property
    def max_model_len(self) -> int:
        """The most tokens in a prompt and its reply together, or in a text or pair to pool."""
        return self._loaded.max_model_len

    def tokenize(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The token ids that `generate` or `embed` would make of `text`."""
        if not isinstance(text, str):
            raise RequestError(f"`text` must be a string, not {type(text).__name__}.", "text")
        return self._loaded.tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def detokenize(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        tokenizer = self._loaded.tokenizer
        size = self._generator.vocab_size if self._generator else tokenizer.vocab_size
        ids = check_token_ids("token_ids", token_ids, size)
        return tokenizer.decode(ids, skip_special_tokens=skip_special_tokens)

    def embed(self, texts: Prompt | Sequence[Prompt], **options: Any) -> Floats:
        """A text's vector, as float32 [dimensions]; or a list of texts', as [texts, dimensions].

        `prompt` goes before each text, and `prompt_name` chooses one of the model's own.
        `dimensions` keeps that many, and `normalize` overrides the model's files. A text that is
        too long is an error, unless `truncate` is True or a number of tokens.
        """
        request, many = embed_request(texts, options)
        vectors = self._pool(request)
        return vectors if many else vectors[0]

    def score(
        self, query: str | Sequence[str], documents: str | Sequence[str], **options: Any
    ) -> Floats:
        """How well each document fits the query, or its own query, as float32 [documents].

        A reranker's scores are probabilities if `activation` is True, and logits if it is False.
        An embedding model's are cosines. It also takes `instruction` and `truncate`.
        """
        return self._pool(score_request(query, documents, options))

    async def aembed(self, texts: Prompt | Sequence[Prompt], **options: Any) -> Floats:
        """`embed`, without blocking the event loop. Cancelling it drops the texts that are left."""
        request, many = embed_request(texts, options)
        vectors = await self._apool(request)
        return vectors if many else vectors[0]

    async def ascore(
        self, query: str | Sequence[str], documents: str | Sequence[str], **options: Any
    ) -> Floats:
        """`score`, without blocking the event loop. Cancelling it drops the pairs that are left."""
        return await self._apool(score_request(query, documents, options))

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

        An image is a part of a message: OpenAI's, or a Pillow image, a file's bytes or a `Path`.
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
        with self._generator_lock:
            self._loaded.close()
            if self._generator and self._pooling.pooler:
                self._generator.close()
        self._adapters = AdapterCache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _model(self) -> LoadedModel:
        """The model that generates. A decoder that pools becomes one too, at its first prompt."""
        return self._generator or self._start_generator(None)

    def _start_generator(self, progress: Progress | None) -> LoadedModel:
        self._pooling.require_generation()
        with self._generator_lock:
            if (pooler := self._pooling.pooler) and not pooler.alive:
                raise EngineError("The model has been closed. Load it again to use it.")
            self._generator = self._generator or self._load_generator(progress=progress)
            return self._generator

    def _pool(self, request: EmbedRequest | ScoreRequest) -> Floats:
        pooler = self._pooling.require_pooler()
        return pooler.run(pooler.prepare(request))

    async def _apool(self, request: EmbedRequest | ScoreRequest) -> Floats:
        pooler = self._pooling.require_pooler()
        job = await asyncio.to_thread(pooler.prepare, request)
        return await asyncio.wrap_future(pooler.submit(job))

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
        generations: list[Generation] = []
        try:
            for generation in prepare_all(self._model, requests):
                generations.append(generation)
        except RequestError as error:
            if many and error.param in ("prompt", "messages"):
                raise RequestError(f"In item {len(generations)}: {error}", error.param) from None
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
