"""The models that may be loaded on demand, and how. Methods read the disk, so they block."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from skipstone.backends import registry
from skipstone.backends.forecast import seems_to_pool
from skipstone.backends.memory import DEFAULT_KV_BYTES, WORKING_BYTES
from skipstone.chat.opening import opening_messages
from skipstone.chat.prompt import PromptBuilder
from skipstone.chat.template import ChatTemplate
from skipstone.checkpoint.files import read_config, read_generation_config
from skipstone.checkpoint.hub import cached_models, ollama, resolve_model
from skipstone.checkpoint.hub.adapters import named_base, split_adapted
from skipstone.checkpoint.hub.describe import Description, describe
from skipstone.checkpoint.hub.labels import quantization_label
from skipstone.checkpoint.hub.names import match_name, parse_hub_name
from skipstone.checkpoint.hub.pending import is_adapter
from skipstone.checkpoint.hub.resolve import locate
from skipstone.checkpoint.peft.files import AdapterFiles
from skipstone.checkpoint.reader import Checkpoint
from skipstone.errors import ConfigError, ModelError, SkipstoneError
from skipstone.images.processors import load_processor
from skipstone.images.reader import ImageReader
from skipstone.load_options import LoadOptions, ModelTask
from skipstone.loaded import LoadedModel
from skipstone.pooling.worker import LoadedPooler
from skipstone.progress import terminal_progress
from skipstone.protocols.pooling.tasks import CHAT, Kind, ServedModel
from skipstone.server.pool.kinds import fetch_any, model_kind
from skipstone.server.pool.memory import memory_need
from skipstone.text.tokenizer import Tokenizer
from skipstone.types import Progress

ALL_OF_OLLAMA = "ollama:*"


@dataclass(frozen=True)
class CatalogEntry:
    name: str
    source: str | Path  # As the operator gave it, or what was found in the cache.
    generating: bool = False  # For the generating side of an embedder or a reranker.


class ModelPreview(NamedTuple):
    """What can be known of a model without its weights."""

    tokenizer: Tokenizer
    chat: PromptBuilder | None  # None for an embedder or a reranker.
    context_length: int | None


@dataclass(frozen=True, kw_only=True)
class Catalog:
    """A request's name is only ever compared with these. It never becomes a path or a URL."""

    allowed: Sequence[str]  # Models' names, and perhaps `ALL_OF_OLLAMA`. The first is the default.
    whole_cache: bool = False  # Whether every model in the Hugging Face cache is allowed too.
    loader: Callable[..., LoadedModel]  # `load_model`, with the operator's options.
    options: LoadOptions = field(default_factory=LoadOptions)  # The same, to size models with.
    pooling_loader: Callable[..., LoadedPooler] | None = None  # For embedders and rerankers.
    pooling_options: LoadOptions = field(default_factory=LoadOptions)

    def __post_init__(self) -> None:
        registry.check_options(self.options)

    @property
    def default(self) -> str:
        if names := self._allowed():
            return names[0]
        raise ConfigError(
            f"{ALL_OF_OLLAMA} allows no model, as Ollama has none here that Skipstone runs. "
            "`skipstone list` shows what it has; OLLAMA_MODELS names its store."
        )

    def names(self) -> list[str]:
        """The cache may hold any kind of model, so only those that can run are offered."""
        by_path = {path: name for name, path in reversed(self._cached().items())}
        cached = sorted(name for path, name in by_path.items() if self._can_run(path))
        return list(dict.fromkeys([*self._allowed(), *cached]))

    def find(self, name: str) -> CatalogEntry | None:
        if allowed := match_name(name, self._allowed()):
            return CatalogEntry(allowed, allowed)
        cached = self._cached()
        if spelling := match_name(name, cached):
            # Under its first name, so that a branch and its commit are loaded once.
            path = cached[spelling]
            return CatalogEntry(next(name for name in cached if cached[name] == path), path)
        return None

    def describe(self, name: str) -> Description | None:
        """Of one of `names`. For a model that has yet to be downloaded, only what its name says."""
        with suppress(SkipstoneError):
            if path := _locate_base(name):
                return describe(path)
            if (hub := parse_hub_name(name)) and hub.label:
                return Description({}, "gguf", quantization_label(hub.label), 0)
        return None

    def kind(self, name: str) -> Kind | None:
        """Of one of `names`. None if only downloading or loading it would show."""
        with suppress(SkipstoneError):
            if (path := _locate_base(name)) and path.is_dir():
                return model_kind(path, self.pooling_options)
        return None

    def preview(self, entry: CatalogEntry) -> ModelPreview | None:
        """None if the model has yet to be downloaded, or its files cannot be read."""
        try:
            if _locate_base(entry.source) is None:
                return None
            folder = resolve_model(entry.source)
            config, tokenizer = read_config(folder), Tokenizer.load(folder)
            if self._kind(entry, folder) != CHAT:
                return ModelPreview(tokenizer, None, None)  # Its length has several sources.
            opening = opening_messages(read_generation_config(folder))
            chat = PromptBuilder(
                ChatTemplate.load(folder), tokenizer, opening, self._images(folder)
            )
        except SkipstoneError:
            return None
        trained = (config.get("text_config") or config).get("max_position_embeddings")
        return ModelPreview(tokenizer, chat, self.options.max_model_len or trained)

    def fetch(self, entry: CatalogEntry, progress: Progress) -> tuple[Path, Kind]:
        with terminal_progress() as shown:
            both = _both(progress, shown)
            folder = fetch_any(entry.source, self.options, self.pooling_options, both)
        return folder, self._kind(entry, folder)

    def min_bytes(self, folder: Path, task: ModelTask) -> int:
        """The memory that the model needs to run at its full context."""
        if task != "generate":
            return memory_need("", folder, task, self.pooling_options).min_bytes
        estimate = registry.estimate_memory(Checkpoint(folder), self.options)
        return WORKING_BYTES + estimate.weight_bytes + estimate.kv_bytes

    def load(
        self, folder: Path, task: ModelTask, spare_bytes: int | None, progress: Progress
    ) -> ServedModel:
        """`spare_bytes` is the free memory beyond `min_bytes`; None if no other model is loaded."""
        if task != "generate":
            if self.pooling_loader is None:
                raise ModelError("This server loads only chat models on demand.")
            with terminal_progress() as shown:
                return self.pooling_loader(folder, progress=_both(progress, shown))
        options, overrides = self.options, {}
        if spare_bytes is not None and not (options.kv_cache_bytes or options.kv_cache_tokens):
            # The default size would count on memory that other models' KV caches have yet to fill.
            estimate = registry.estimate_memory(Checkpoint(folder), options)
            if estimate.exact or not options.max_model_len:  # A guess might not hold that length.
                share = min(estimate.kv_bytes + spare_bytes // 4, DEFAULT_KV_BYTES)
                overrides["kv_cache_bytes"] = max(estimate.kv_bytes, share)
        with terminal_progress() as shown:
            return self.loader(folder, progress=_both(progress, shown), **overrides)

    def _kind(self, entry: CatalogEntry, folder: Path) -> Kind:
        return CHAT if entry.generating else model_kind(folder, self.pooling_options)

    def _images(self, folder: Path) -> ImageReader | None:
        if self.options.language_model_only:
            return None
        if not (processor := load_processor(folder, self.options.max_image_tokens)):
            return None
        backend = registry.choose_backend(read_config(folder), self.options).backend
        return (
            ImageReader(processor, self.options)
            if registry.BACKENDS[backend].reads_images
            else None
        )

    def _allowed(self) -> list[str]:
        names: list[str] = []
        for name in self.allowed:
            if name == ALL_OF_OLLAMA:
                # One that is also allowed by name keeps that spelling, and is loaded once.
                stored = map(str, ollama.stored_names())
                others = (each for each in stored if not match_name(each, self.allowed))
                names += filter(self._can_run, others)
            else:
                names.append(name)
        return names

    def _cached(self) -> dict[str, Path]:
        """An adapter is left out, since it names its base, which may be any path or download."""
        models = cached_models() if self.whole_cache else {}
        return {name: path for name, path in models.items() if not is_adapter(path)}

    def _can_run(self, source: str | Path) -> bool:
        try:
            path = locate(source)
            if path and path.is_dir() and model_kind(path, self.pooling_options) != CHAT:
                return bool(self.pooling_loader) and seems_to_pool(path, self.pooling_options)
            return bool(path and registry.seems_runnable(describe(path).config, self.options))
        except SkipstoneError:
            return False


def _locate_base(source: str | Path) -> Path | None:
    """A model's files, or an adapter's base's. None if either would have to be downloaded."""
    if parts := split_adapted(source):
        return locate(parts[1]) and _locate_base(parts[0])
    if (path := locate(source)) and path.is_dir() and is_adapter(path):
        return locate(named_base(AdapterFiles.find(path)))
    return path


def _both(first: Progress, second: Progress) -> Progress:
    def progress(stage: str, done: int, total: int) -> None:
        first(stage, done, total)
        second(stage, done, total)

    return progress
