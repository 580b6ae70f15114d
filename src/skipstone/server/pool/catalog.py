"""The models that may be loaded on demand, and how. Methods read the disk, so they block."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from skipstone.backends import registry
from skipstone.backends.memory import DEFAULT_KV_BYTES, WORKING_BYTES
from skipstone.chat.prompt import PromptBuilder
from skipstone.chat.template import ChatTemplate
from skipstone.checkpoint.files import read_config
from skipstone.checkpoint.hub import cached_models
from skipstone.checkpoint.reader import Checkpoint
from skipstone.errors import SkipstoneError
from skipstone.load_options import LoadOptions
from skipstone.loaded import LoadedModel
from skipstone.progress import terminal_progress
from skipstone.text.tokenizer import Tokenizer
from skipstone.types import Progress


@dataclass(frozen=True)
class CatalogEntry:
    name: str
    source: str | Path  # As the operator gave it, or a folder that was found in the cache.


class ModelPreview(NamedTuple):
    """What can be known of a model without its weights."""

    tokenizer: Tokenizer
    chat: PromptBuilder
    context_length: int | None


@dataclass(frozen=True, kw_only=True)
class Catalog:
    """A request's name is only ever compared with these. It never becomes a path or a URL."""

    allowed: Sequence[str]  # Hub names and folders. The first is the default.
    whole_cache: bool = False  # Whether every model in the Hugging Face cache is allowed too.
    loader: Callable[..., LoadedModel]  # `load_model`, with the operator's options.
    options: LoadOptions = field(default_factory=LoadOptions)  # The same, to size models with.

    def __post_init__(self) -> None:
        registry.check_options(self.options)

    @property
    def default(self) -> str:
        return self.allowed[0]

    def names(self) -> list[str]:
        """The cache may hold any kind of model, so only those that can run are offered."""
        by_folder = {folder: name for name, folder in reversed(self._cached().items())}
        cached = sorted(name for folder, name in by_folder.items() if self._can_run(folder))
        return list(dict.fromkeys([*self.allowed, *cached]))

    def find(self, name: str) -> CatalogEntry | None:
        for spelling in (name, name.removesuffix("@main")):
            if spelling in self.allowed:
                return CatalogEntry(spelling, spelling)
        cached = self._cached()
        if folder := cached.get(name):
            # Under its first name, so that a branch and its commit are loaded once.
            return CatalogEntry(next(name for name in cached if cached[name] == folder), folder)
        return None

    def preview(self, entry: CatalogEntry) -> ModelPreview | None:
        """None if the model has yet to be downloaded, or its files cannot be read."""
        folder = cached_models().get(str(entry.source)) or Path(entry.source).expanduser()
        try:
            config, tokenizer = read_config(folder), Tokenizer.load(folder)
            chat = PromptBuilder(ChatTemplate.load(folder), tokenizer)
        except SkipstoneError:
            return None
        trained = (config.get("text_config") or config).get("max_position_embeddings")
        return ModelPreview(tokenizer, chat, self.options.max_model_len or trained)

    def fetch(self, entry: CatalogEntry, progress: Progress) -> Path:
        with terminal_progress() as shown:
            return registry.fetch_model(entry.source, self.options, _both(progress, shown))

    def min_bytes(self, folder: Path) -> int:
        """The memory that the model needs to run at its full context."""
        estimate = registry.estimate_memory(Checkpoint(folder), self.options)
        return WORKING_BYTES + estimate.weight_bytes + estimate.kv_bytes

    def load(self, folder: Path, spare_bytes: int | None, progress: Progress) -> LoadedModel:
        """`spare_bytes` is the free memory beyond `min_bytes`; None if no other model is loaded."""
        options, overrides = self.options, {}
        if spare_bytes is not None and not (options.kv_cache_bytes or options.kv_cache_tokens):
            # The default size would count on memory that other models' KV caches have yet to fill.
            estimate = registry.estimate_memory(Checkpoint(folder), options)
            if estimate.exact or not options.max_model_len:  # A guess might not hold that length.
                share = min(estimate.kv_bytes + spare_bytes // 4, DEFAULT_KV_BYTES)
                overrides["kv_cache_bytes"] = max(estimate.kv_bytes, share)
        with terminal_progress() as shown:
            return self.loader(folder, progress=_both(progress, shown), **overrides)

    def _cached(self) -> dict[str, Path]:
        return cached_models() if self.whole_cache else {}

    def _can_run(self, folder: Path) -> bool:
        try:
            return registry.seems_runnable(read_config(folder), self.options)
        except SkipstoneError:
            return False


def _both(first: Progress, second: Progress) -> Progress:
    def progress(stage: str, done: int, total: int) -> None:
        first(stage, done, total)
        second(stage, done, total)

    return progress
