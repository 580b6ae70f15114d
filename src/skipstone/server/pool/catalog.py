"""The models that may be loaded on demand, and how. Its methods read the disk, so they block."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from skipstone.backends.registry import check_config, choose_backend, seems_runnable
from skipstone.checkpoint.files import read_config
from skipstone.checkpoint.hub import cached_models, resolve_model
from skipstone.errors import SkipstoneError
from skipstone.load_options import LoadOptions
from skipstone.loaded import LoadedModel
from skipstone.progress import terminal_progress
from skipstone.types import Progress


@dataclass(frozen=True)
class Entry:
    name: str
    source: str | Path  # The operator's own words, or a folder that was found in the cache.


@dataclass(frozen=True, kw_only=True)
class Catalog:
    """A request's name is only ever compared with these. It never becomes a path or a URL."""

    allowed: Sequence[str]  # Hub names and folders. The first is the default.
    whole_cache: bool = False  # Whether every model in the Hugging Face cache is allowed too.
    loader: Callable[..., LoadedModel]  # `load_model`, with the operator's options.
    options: LoadOptions = field(default_factory=LoadOptions)  # The same, to size models with.

    @property
    def default(self) -> str:
        return self.allowed[0]

    def names(self) -> list[str]:
        """The cache may hold any kind of model, so only those that can run are offered."""
        by_folder = {folder: name for name, folder in reversed(self._cached().items())}
        cached = sorted(name for folder, name in by_folder.items() if self._can_run(folder))
        return list(dict.fromkeys([*self.allowed, *cached]))

    def find(self, name: str) -> Entry | None:
        for spelling in (name, name.removesuffix("@main")):
            if spelling in self.allowed:
                return Entry(spelling, spelling)
        cached = self._cached()
        if folder := cached.get(name):
            # Under its first name, so that a branch and its commit are loaded once.
            return Entry(next(name for name in cached if cached[name] == folder), folder)
        return None

    def fetch(self, entry: Entry, progress: Progress) -> Path:
        check = partial(check_config, options=self.options)
        with terminal_progress() as shown:
            return resolve_model(
                entry.source, _both(progress, shown), check, whole=self.options.needs_torch
            )

    def least_bytes(self, folder: Path) -> int:
        """The memory that the model needs to run at its full context."""
        from skipstone.backends.cpu.memory import WORKING_BYTES

        return WORKING_BYTES + sum(self._weight_and_kv_bytes(folder))

    def load(self, folder: Path, spare_bytes: int | None, progress: Progress) -> LoadedModel:
        """`spare_bytes` is what other models leave beyond `least_bytes`, if there are any."""
        options = {}
        sized = self.options.kv_cache_bytes or self.options.kv_cache_tokens
        # On PyTorch, only the load shows what a given context takes.
        sized = sized or (self.options.max_model_len and self._on_torch(folder))
        if spare_bytes is not None and not sized:
            from skipstone.backends.cpu.memory import DEFAULT_KV_BYTES

            # The usual default would count on memory that their caches are yet to fill.
            least = self._weight_and_kv_bytes(folder)[1]
            options["kv_cache_bytes"] = max(least, min(least + spare_bytes // 4, DEFAULT_KV_BYTES))
        with terminal_progress() as shown:
            return self.loader(folder, progress=_both(progress, shown), **options)

    def _cached(self) -> dict[str, Path]:
        return cached_models() if self.whole_cache else {}

    def _can_run(self, folder: Path) -> bool:
        try:
            return seems_runnable(read_config(folder), self.options)
        except SkipstoneError:
            return False

    def _on_torch(self, folder: Path) -> bool:
        return choose_backend(read_config(folder), self.options).backend == "torch"

    def _weight_and_kv_bytes(self, folder: Path) -> tuple[int, int]:
        from skipstone.backends.cpu.memory import page_bytes_of, pages_for, slot_bytes_of
        from skipstone.checkpoint.reader import Checkpoint
        from skipstone.graph.plan import make_plan
        from skipstone.models.architectures import describe
        from skipstone.quantize.layout import Layout

        if self._on_torch(folder):  # An estimate: on a CPU, 16-bit weights may be widened.
            stored = Checkpoint(folder).file_bytes
            return 2 * stored, self.options.kv_cache_bytes or stored
        checkpoint, options = Checkpoint(folder), self.options
        plan = make_plan(describe(checkpoint.config, options.max_model_len), options.kv_cache_dtype)
        tokens = options.kv_cache_tokens or options.max_model_len or plan.context
        kv_bytes = options.kv_cache_bytes or pages_for(tokens) * page_bytes_of(
            plan
        ) + slot_bytes_of(plan)
        return Layout(checkpoint, plan, options.native_quantization).nbytes, kv_bytes


def _both(first: Progress, second: Progress) -> Progress:
    def progress(stage: str, done: int, total: int) -> None:
        first(stage, done, total)
        second(stage, done, total)

    return progress
