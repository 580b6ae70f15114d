"""A loaded model with a LoRA adapter beside it. All of a model's adapters share its engine."""

import logging
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from skipstone.checkpoint.hub import fetch_adapter, pinned_adapter_name
from skipstone.checkpoint.peft.files import AdapterFiles
from skipstone.errors import ConfigError, ModelError
from skipstone.loaded import LoadedModel
from skipstone.types import Adapter, Progress, Request

if TYPE_CHECKING:
    from skipstone.grammar.compiler import GrammarCompiler

logger = logging.getLogger("skipstone")

KEPT_ADAPTERS = 16


class AdaptedModel(LoadedModel):
    """The base under another name, whose requests all get the adapter."""

    def __init__(self, base: LoadedModel, name: str, adapter: Adapter) -> None:
        self.base, self.name, self.adapter = base, name, adapter

    def __getattr__(self, name: str) -> Any:
        return getattr(self.base, name)

    @property
    def compiler(self) -> "GrammarCompiler":
        return self.base.compiler

    def check(self, request: Request) -> Request:
        return self.base.check(replace(request, adapter=self.adapter))


def require_adapters(model: LoadedModel) -> None:
    if model.adapters is None:
        raise ConfigError(
            f"The {model.info.name} back end, on which {model.name} runs, has no LoRA adapters. "
            "Merge the adapter with PEFT's merge_and_unload(), and use the model that this gives."
        )


def read_adapter(
    model: LoadedModel, files: AdapterFiles, source: str, max_rank: int | None = None
) -> Adapter:
    """Reads these two files and no others. It blocks, and the engine may run meanwhile."""
    require_adapters(model)
    assert model.adapters
    weights = model.adapters.load(files, max_rank)
    return Adapter(digest=weights.digest, source=source, weights=weights)


def load_adapter(
    model: LoadedModel,
    source: str | Path,
    max_rank: int | None = None,
    progress: Progress | None = None,
) -> Adapter:
    """From a folder, or a Hub name. Never pass it what a server's client has sent."""
    require_adapters(model)
    files = fetch_adapter(source, progress)
    adapter = read_adapter(model, files, pinned_adapter_name(source), max_rank)
    _warn_of_own_template(model, files.config.parent)
    return adapter


def restore_adapter(model: LoadedModel, wanted: Adapter) -> Adapter:
    """Load an adapter that another process has loaded, and check that it is the same."""
    adapter = read_adapter(model, fetch_adapter(wanted.source), wanted.source)
    if adapter.digest != wanted.digest:
        raise ModelError(
            f"The adapter in {wanted.source} has changed since it was loaded, or differs between "
            "machines. Load it again."
        )
    return adapter


def _warn_of_own_template(model: LoadedModel, folder: Path) -> None:
    from skipstone.chat.template import ChatTemplate

    try:
        own = ChatTemplate.load(folder)
    except ModelError:
        return  # It is not used.
    if own and own.source != (model.template and model.template.source):
        logger.warning(
            "The adapter in %a has its own chat template, but beside a base it gets the base's. "
            "Pass that one as --chat-template, or give the adapter's folder as the model.",
            str(folder),
        )


class AdapterCache:
    """The adapters that were used last. One that is dropped lives until its requests have ended."""

    def __init__(self, size: int = KEPT_ADAPTERS) -> None:
        self._size = size
        self._kept: OrderedDict[Hashable, tuple[object, Adapter]] = OrderedDict()
        self._lock = threading.Lock()  # Never held during a load, which may be a download.
        self._load_lock = threading.Lock()

    def __iter__(self) -> Iterator[Hashable]:
        return iter(list(self._kept))

    def get(
        self, key: Hashable, version: object, load: Callable[[], Adapter], again: bool = False
    ) -> Adapter:
        """Calls `load` if asked to load `again`, or if this version of the adapter is not kept."""
        if not again and (adapter := self._find(key, version)):
            return adapter
        with self._load_lock:
            if not again and (adapter := self._find(key, version)):  # Another thread's load.
                return adapter
            adapter = load()
            with self._lock:
                self._kept[key] = version, adapter
                self._kept.move_to_end(key)
                if len(self._kept) > self._size:
                    self._kept.popitem(last=False)
            return adapter

    def remove(self, key: Hashable) -> bool:
        with self._lock:
            return self._kept.pop(key, None) is not None

    def _find(self, key: Hashable, version: object) -> Adapter | None:
        with self._lock:
            if (kept := self._kept.get(key)) is None or kept[0] != version:
                return None
            self._kept.move_to_end(key)
            return kept[1]
