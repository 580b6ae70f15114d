"""A model that is ready for requests. `LLM` and the server are both built on it."""

import logging
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from skipstone.backends.protocol import Backend
from skipstone.chat.opening import opening_messages
from skipstone.chat.prompt import PromptBuilder
from skipstone.chat.template import ChatTemplate
from skipstone.engine.core import Engine
from skipstone.engine.defaults import GenerationDefaults
from skipstone.engine.drafting import Drafter
from skipstone.engine.events import EngineStats, ProbeRows
from skipstone.engine.host.cores import SharedCores
from skipstone.engine.host.dispatcher import StreamDispatcher
from skipstone.engine.host.handle import EngineHandle, Listener
from skipstone.engine.host.stream import Stream
from skipstone.engine.host.thread import EngineThread
from skipstone.engine.params import check_request
from skipstone.engine.scheduler import SchedulerLimits
from skipstone.errors import ConfigError, ModelError, RequestError
from skipstone.images.processor import ImageProcessor
from skipstone.images.reader import ImageReader
from skipstone.load_options import LoadOptions
from skipstone.text.tokenizer import Tokenizer
from skipstone.types import Progress, Request, SamplingParams

if TYPE_CHECKING:
    from skipstone.backends.registry import BackendSpec
    from skipstone.grammar.compiler import GrammarCompiler
    from skipstone.speculate.table_file import WarmedTable

_NO_TOWER = (
    "The model has no vision tower that Skipstone runs. Send it text alone, or use SmolVLM, "
    "Gemma 3 or Qwen3.5, from safetensors files that include the tower."
)


class LoadedModel:
    """Takes over `backend` and runs an engine on it. Any thread may call it."""

    def __init__(
        self,
        name: str,
        backend: Backend,
        tokenizer: Tokenizer,
        *,
        template: ChatTemplate | None = None,
        generation_config: Mapping[str, Any] | None = None,
        limits: SchedulerLimits | None = None,
        drafter: Drafter | None = None,
        warmed: "WarmedTable | None" = None,  # The table that the drafter was given.
        folder: Path | None = None,
        cores: SharedCores | None = None,
        image_processor: ImageProcessor | None = None,
        no_images_reason: str = _NO_TOWER,
        options: LoadOptions | None = None,  # For the sources of images, and their limits.
    ) -> None:
        self.name = name
        self.folder = folder
        self.tokenizer = tokenizer
        self.image_processor = image_processor
        self.no_images_reason = no_images_reason  # For a client, if there is no processor.
        images = ImageReader(image_processor, options) if image_processor else None
        opening = opening_messages(generation_config or {})
        self.chat = PromptBuilder(template, tokenizer, opening, images)
        self.defaults = GenerationDefaults.from_config(
            generation_config or {}, tokenizer.eos_token_id
        ).with_stop_tokens(tokenizer.special_tokens)
        self.info = backend.info
        self.adapters = backend.adapters
        self.max_model_len = backend.info.max_model_len
        self.vocab_size = backend.info.vocab_size
        self.speculates = drafter is not None
        self.warmed = warmed
        usual = SchedulerLimits(max_rows=backend.info.prefill_rows or SchedulerLimits.max_rows)
        self.backend, self._limits = backend, limits or usual
        engine = self.new_engine(drafter)
        # A one-token request at top priority, run after a failed pass to test the engine.
        one_token = SamplingParams(max_tokens=min(1, self.max_model_len - 1), seed=0)
        canary = self.check(Request(id="", prompt=[0], params=one_token, priority=-(2**63)))
        cores = cores if backend.info.device == "cpu" else None
        start = partial(EngineThread, engine, canary=canary, cores=cores)
        self._dispatcher = StreamDispatcher(start)
        self.handle = self._dispatcher.handle
        self._compiler: GrammarCompiler | None = None
        self._compiler_lock = threading.Lock()

    @property
    def template(self) -> ChatTemplate | None:
        return self.chat.template

    @property
    def alive(self) -> bool:
        return self.handle.alive

    @property
    def warmed_tokens(self) -> int:
        return self.warmed.tokens if self.warmed else 0

    def new_engine(self, drafter: Drafter | None) -> Engine:
        """An engine on this back end, for a caller that steps it and submits nothing meanwhile."""
        ends = self.defaults.eos_token_ids
        return Engine(self.backend, self.tokenizer, ends, limits=self._limits, drafter=drafter)

    def stats(self) -> EngineStats:
        stats = self.handle.stats()
        if decoded_bytes := self.chat.images and self.chat.images.cached_bytes:
            return replace(stats, image_bytes_cached=stats.image_bytes_cached + decoded_bytes)
        return stats

    def memory(self) -> tuple[int, int]:
        """Bytes held by the weights and running requests, and by the prefix cache alone."""
        stats = self.stats()
        size, windows, kv_bytes = stats.page_size, stats.windows, self.info.kv_bytes
        active = self.info.weight_bytes + kv_bytes(
            size * stats.pages_used, size * windows.pages_used
        )
        cached = kv_bytes(size * stats.pages_cached, size * windows.pages_cached)
        cached += stats.state_bytes_cached + stats.image_bytes_cached
        return active + stats.state_bytes_used, cached

    def check(self, request: Request) -> Request:
        """Raise the RequestError that `submit` would, or give the request as it would run.

        This compiles a constraint the first time, so keep it off an event loop.
        """
        if (processor := self.image_processor) is None and request.images:
            raise RequestError(self.no_images_reason, "images")
        request = check_request(
            request,
            self.defaults,
            self.tokenizer,
            vocab_size=self.vocab_size,
            max_model_len=self.max_model_len,
            image_token_id=processor.placeholder_id if processor else None,
        )
        if request.params.constraint and request.grammar is None:
            return self.compiler.prepare(request)
        return request

    @property
    def compiler(self) -> "GrammarCompiler":
        """Made on first use, since indexing the vocabulary would slow every start."""
        from skipstone.grammar.compiler import GrammarCompiler

        with self._compiler_lock:
            if self._compiler is None:
                ends = self.defaults.eos_token_ids
                self._compiler = GrammarCompiler(self.tokenizer, self.vocab_size, ends)
            return self._compiler

    def submit(
        self,
        request: Request,
        probed: list[ProbeRows] | None = None,
        *,
        backlog: int | None = None,
        notify: Callable[[], None] | None = None,
        checked: bool = False,
    ) -> Stream:
        """Check and queue a request. The answers to its probe are appended to `probed`.

        With `backlog` deltas unread, the request is preempted until half of them are read.
        The engine's thread calls `notify` after each delta or failure, so it must not block.
        `checked` says that `check` gave this request.
        """
        return self._dispatcher.open(
            request if checked else self.check(request), probed, backlog, notify
        )

    def hand_over(self, start: Callable[[Listener], EngineHandle]) -> None:
        """Close the engine, and send later requests to the one that `start` gives."""
        self.close()
        self._dispatcher = StreamDispatcher(start)
        self.handle = self._dispatcher.handle

    def close(self) -> None:
        self.handle.close()


def load_model(
    model: str | Path,
    *,
    progress: Progress | None = None,
    cores: SharedCores | None = None,
    **fields: Any,
) -> LoadedModel:
    """Load a model, by its name or path. `fields` are those of `LoadOptions`.

    Models that are given the same `cores` take turns on them.
    """
    # Imported here, so that a `LoadedModel` over any other back end needs none of them.
    from skipstone.backends import registry
    from skipstone.backends.forecast import fetch_model
    from skipstone.checkpoint.reader import Checkpoint
    from skipstone.speculate.loading import check_vocabulary, find_drafter
    from skipstone.speculate.speculator import Speculator
    from skipstone.speculate.table_file import TableFile

    if not isinstance(model, str | Path):
        raise ConfigError(f"`model` must be a name or a path, not {model!r}.")
    if (options := LoadOptions(**fields)).task not in ("auto", "generate"):
        raise ConfigError(
            f'A model that is loaded with the `task` "{options.task}" generates no text. Leave '
            "`task` (--task) out."
        )
    options = replace(options, task="generate")
    registry.check_options(options)
    speculate = options.speculate
    drafter = None if speculate in ("auto", "off") else find_drafter(speculate, progress)
    folder = fetch_model(model, options, progress)
    checkpoint = Checkpoint(folder)
    table_file = None
    if speculate != "off":
        with suppress(ConfigError):  # There is no cache folder, which not every back end needs.
            table_file = TableFile(checkpoint)
            table_file.read_ahead()
    choice = registry.choose_backend(checkpoint.config, options)
    # These fail fast, so they come before the weights, which may take minutes to pack.
    tokenizer = Tokenizer.load(folder)
    template = ChatTemplate.load(folder)
    GenerationDefaults.from_config(checkpoint.generation_config)  # Only to check it.
    processor, no_images_reason = _find_processor(
        folder, tokenizer, options, registry.BACKENDS[choice.backend]
    )
    if no_images_reason:  # No image could reach the tower, so it is not loaded.
        options = replace(options, language_model_only=True)
    if drafter:
        check_vocabulary(drafter, tokenizer)
    backend = registry.load_backend(choice, checkpoint, options, drafter, progress)
    speculates = speculate != "off" and backend.info.max_draft_tokens != 0
    warmed = None
    if speculates and table_file:
        warmed = table_file.find(tokenizer, backend.info.vocab_size)
    return LoadedModel(
        str(model),
        backend,
        tokenizer,
        template=template,
        generation_config=checkpoint.generation_config,
        limits=SchedulerLimits(
            max_running=options.max_num_seqs or SchedulerLimits.max_running,
            max_rows=options.max_num_batched_tokens
            or backend.info.prefill_rows
            or SchedulerLimits.max_rows,
        ),
        drafter=Speculator(backend, warmed=warmed and warmed.table) if speculates else None,
        warmed=warmed,
        folder=folder,
        cores=cores,
        image_processor=processor if backend.vision else None,
        no_images_reason=no_images_reason or _NO_TOWER,
        options=options,
    )


def _find_processor(
    folder: Path, tokenizer: Tokenizer, options: LoadOptions, backend: "BackendSpec"
) -> tuple[ImageProcessor | None, str | None]:
    """The model's image processor, if it has one; or what to tell a client of why it is unused."""
    from skipstone.images.processors import check_tokens, load_processor

    if options.language_model_only:
        return None, (
            "Images are turned off for this model. Send it text alone, or load it without "
            "`language_model_only` (--language-model-only)."
        )
    if not backend.reads_images:
        return None, (
            f"The model runs on the {backend.title} back end, which reads no images. Send it text "
            "alone, or use SmolVLM, Gemma 3 or Qwen3.5 on the native one."
        )
    try:
        if processor := load_processor(folder, options.max_image_tokens):
            check_tokens(processor, partial(tokenizer.encode, add_special_tokens=False))
        return processor, None
    except ModelError as error:  # Its language model still serves.
        logging.getLogger("skipstone").warning("The model will not see images. %s", error)
        return None, "The model's image settings are invalid, as its log says. Send it text alone."
