"""The models that a server answers for: which are loaded, and when each is unloaded.

Everything here runs on the event loop, and hands slow work to threads. So between two awaits
nothing else can hold, load or unload a model.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from skipstone.checkpoint.hub.describe import Description, describe
from skipstone.checkpoint.hub.names import match_name
from skipstone.errors import EngineError, OutOfMemoryError, RequestError, SkipstoneError
from skipstone.load_options import ModelTask
from skipstone.loaded import LoadedModel
from skipstone.machine import available_memory_bytes
from skipstone.protocols.errors import ApiError
from skipstone.protocols.pooling.tasks import Kind, ServedModel, task_of
from skipstone.server.pool.catalog import Catalog, ModelPreview
from skipstone.server.pool.memory import committed_bytes
from skipstone.server.pool.slot import ModelSlot
from skipstone.types import Progress

logger = logging.getLogger(__name__)

ANY_NAME = "*"
MAX_ADAPTERS = 4096
_MAX_ADAPTER_NAME_CHARS = 256
_LOW_MEMORY_BYTES = 200_000_000  # With less than this available, idle models are unloaded early.
_MEMORY_CHECK_S = 5.0  # How often that is checked, while a model is idle.


class ModelPool:
    """`resident` stays loaded, and also answers to `aliases`. `catalog`'s models load on demand.

    With the alias `ANY_NAME`, a name that no model has stands for the route's default model.
    """

    def __init__(
        self,
        resident: ServedModel | None,
        *,
        aliases: Sequence[str] = (),
        catalog: Catalog | None = None,
        idle_timeout_s: float = 300.0,
    ) -> None:
        self.residents: list[ServedModel] = []
        self.resident: LoadedModel | None = None  # The first of them that generates.
        self.created = int(time.time())
        self._catalog = catalog
        self._idle_timeout_s = idle_timeout_s
        self._models: dict[str, ModelSlot] = {}  # By every name that has been found.
        # The resident model's LoRA adapters. A request keeps the one that it found until it ends.
        self.adapters: dict[str, ModelSlot] = {}
        self.default = resident.name if resident else catalog.default if catalog else ""
        self.answers_any_name = False
        self.defaults: dict[ModelTask, str] = {}  # What choice.py has chosen for each task.
        self._load_lock = asyncio.Lock()  # Concurrent loads would count on the same memory.
        self._closing: set[asyncio.Future[None]] = set()
        self._timer: asyncio.TimerHandle | None = None
        if resident:
            self.add_resident(resident, aliases)

    def add_resident(self, model: ServedModel, aliases: Sequence[str] = ()) -> None:
        """One more model that stays loaded. Call this before the server starts."""
        self.residents.append(model)
        if self.resident is None and isinstance(model, LoadedModel):
            self.resident = model
        slot = ModelSlot(model.name, None, model)
        self._models |= {name: slot for name in (model.name, *aliases) if name != ANY_NAME}
        self.answers_any_name |= ANY_NAME in aliases

    def add_generator(self, name: str, loader: Callable[[Progress], ServedModel]) -> None:
        """Let a resident embedder or reranker generate too. Once loaded, that side stays."""
        self._models[name].add_generator().loader = loader

    def was_named(self, name: str) -> bool:
        """Whether the operator chose this model of `listing`, which is otherwise only cached."""
        catalog, slot = self._catalog, self._models.get(name)
        if catalog is None or not catalog.whole_cache or name in catalog.allowed:
            return True
        return slot is not None and slot.entry is None

    @property
    def may_read_images(self) -> bool:
        """Any model that is loaded on demand might."""
        chats = (model.chat for model in self.residents if isinstance(model, LoadedModel))
        return self._catalog is not None or any(chat.images for chat in chats)

    @property
    def loaded(self) -> list[ServedModel]:
        return [slot.model for slot in self._all() if slot.model]

    async def listing(self) -> dict[str, ServedModel | None]:
        """The names to offer, with the default first, and the models that are loaded."""
        resident = [name for name, slot in self._models.items() if slot.entry is None]
        others = await asyncio.to_thread(self._catalog.names) if self._catalog else []
        ready = {
            name: slot.ready or slot.sides[-1].ready
            for name, slot in (self._models | self.adapters).items()
        }
        return {name: ready.get(name) for name in (*resident, *self.adapters, *others)}

    def check_adapter_name(self, name: str, *, may_replace: bool = False) -> None:
        problem = None
        models = (*self._models, ANY_NAME, *(self._catalog.allowed if self._catalog else ()))
        if not name or len(name) > _MAX_ADAPTER_NAME_CHARS or not name.isprintable():
            problem = f"is not 1 to {_MAX_ADAPTER_NAME_CHARS} printable characters. Choose another"
        elif match_name(name, models):  # In any spelling, since `find` tries the adapters first.
            problem = "is a model's. Choose another"
        elif name in self.adapters and not may_replace:
            problem = "has already been loaded. To replace that adapter, set `load_inplace`"
        elif name not in self.adapters and len(self.adapters) >= MAX_ADAPTERS:
            problem = f"is one more than the {MAX_ADAPTERS:,} allowed. Unload an adapter"
        if problem:
            raise RequestError(f"The adapter's name {name[:200]!r} {problem}.", "lora_name")

    def add_adapter(self, adapted: LoadedModel, path: str) -> None:
        """It takes the place of any adapter with its name."""
        self.check_adapter_name(adapted.name, may_replace=True)
        self.adapters[adapted.name] = ModelSlot(adapted.name, None, adapted, adapter_path=path)

    async def find(self, name: str | None, default: str | None = None) -> ModelSlot:
        """A request that names no model gets `default`, or else the first model."""
        name = name or default or self.default
        if adapter := self.adapters.get(name) or self.adapters.get(name.removesuffix(":latest")):
            return adapter
        name = match_name(name, self._models) or name
        slot = self._models.get(name)
        if slot and (slot.model or slot.loading):
            return slot
        entry = await asyncio.to_thread(self._catalog.find, name) if self._catalog else None
        if entry is None and self.answers_any_name:
            return await self.find(default if default != name else None)
        if entry is None:
            known = ", ".join(map(repr, list(await self.listing())[:10]))
            raise ApiError(
                404,
                f"The model {name[:200]!r} is not served here. Name one of {known}, or leave "
                "`model` out.",
                param="model",
                code="model_not_found",
            )
        slot = self._models[name] = self._models.setdefault(
            entry.name, ModelSlot(entry.name, entry)
        )
        if slot.entry:
            slot.entry = entry  # The cache may have moved on to another commit.
        return slot

    @contextmanager
    def hold(self, slot: ModelSlot) -> Iterator[None]:
        """The model is not unloaded inside this block."""
        slot.holders += 1
        try:
            yield
        finally:
            slot.holders -= 1
            slot.used_at = time.monotonic()
            if slot.entry:
                self._unload_idle()

    async def load(self, slot: ModelSlot) -> ServedModel:
        """Callers share one load, which continues even if all of them leave."""
        if model := slot.ready:
            return model
        if slot.loading is None:
            slot.loading = asyncio.create_task(self._load(slot))
            slot.loading.add_done_callback(lambda task: task.cancelled() or task.exception())
        return await asyncio.shield(slot.loading)

    async def preview(self, slot: ModelSlot) -> ModelPreview | None:
        """It neither loads a model on demand nor downloads it."""
        if model := slot.ready or (await self.load(slot) if slot.loader else None):
            chat = model.chat if isinstance(model, LoadedModel) else None
            return ModelPreview(model.tokenizer, chat, model.max_model_len)
        assert self._catalog and slot.entry  # noqa: PT018
        return await asyncio.to_thread(self._catalog.preview, slot.entry)

    async def kind(self, name: str) -> Kind | None:
        """Of a model in `listing`. None if only downloading or loading it would show."""
        slot = self.adapters.get(name) or self._models.get(name)
        if slot and slot.model:
            return Kind(task_of(slot.model), also_generates=slot.generator is not None)
        return await asyncio.to_thread(self._catalog.kind, name) if self._catalog else None

    async def describe(self, name: str) -> Description | None:
        """What the files of a model in `listing` are, if they are here and can be read."""
        slot, catalog = self.adapters.get(name) or self._models.get(name), self._catalog
        if slot and slot.model and (folder := slot.model.folder):
            with suppress(SkipstoneError):
                return await asyncio.to_thread(describe, folder)
        is_resident = slot and slot.entry is None
        return (
            await asyncio.to_thread(catalog.describe, name) if catalog and not is_resident else None
        )

    def expiries(self) -> list[tuple[ServedModel, float]]:
        """Each loaded model, and the seconds until it is unloaded if no request comes."""
        found, now = [], time.monotonic()
        for slot in self._all():
            if model := slot.ready:
                idle_s = 0.0 if slot.holders else now - slot.used_at
                found.append((model, self._idle_timeout_s - idle_s if slot.entry else math.inf))
        return found

    def unload_when_idle(self, slot: ModelSlot) -> None:
        """As `reset`, for one model."""
        for side in slot.sides:
            side.unload_when_idle = bool(side.entry and (side.model or side.loading))
        self._unload_idle()

    async def reset(self) -> None:
        """Unload the models that were loaded on demand: now, or as their requests end."""
        for slot in self._all():
            slot.unload_when_idle = bool(slot.entry and (slot.model or slot.loading))
        self._unload_idle()
        await self._wait_for_unloads()

    def close(self) -> None:
        for model in self.loaded:
            model.close()

    def _all(self) -> list[ModelSlot]:
        return [side for slot in dict.fromkeys(self._models.values()) for side in slot.sides]

    async def _load(self, slot: ModelSlot) -> ServedModel:
        loop, abandoned = asyncio.get_running_loop(), False

        def progress(stage: str, done: int, total: int) -> None:
            if abandoned:  # The one way to stop a thread that would keep the process for minutes.
                raise EngineError("The server is stopping.")
            for watcher in tuple(slot.watchers):
                loop.call_soon_threadsafe(watcher, stage, done, total)

        try:
            with self.hold(slot):
                self._unload(slot, "its engine has died")
                if slot.loader:
                    async with self._load_lock:
                        model = await asyncio.to_thread(slot.loader, progress)
                else:
                    model = await self._load_from_catalog(slot, progress)
                model.name, slot.model = slot.name, model
                logger.info("Loaded %a.", slot.name)
                return model
        except SkipstoneError as error:
            logger.error("Cannot load %a: %a", slot.name, str(error))
            raise _refusal(slot.name, error) from None
        finally:
            abandoned, slot.loading = True, None
            slot.unload_when_idle &= slot.model is not None

    async def _load_from_catalog(self, slot: ModelSlot, progress: Progress) -> ServedModel:
        catalog = self._catalog
        assert catalog and slot.entry  # noqa: PT018
        folder, kind = await asyncio.to_thread(catalog.fetch, slot.entry, progress)
        if kind.also_generates:
            slot.add_generator()
        async with self._load_lock:
            needed = await asyncio.to_thread(catalog.min_bytes, folder, kind.task)
            spare = await self._make_room(needed)
            return await asyncio.to_thread(catalog.load, folder, kind.task, spare, progress)

    async def _make_room(self, needed: int) -> int | None:
        """Unload idle models until this one fits. Gives the spare bytes, or None if it is alone."""
        while True:
            await self._wait_for_unloads()
            if not self.loaded:
                return None
            spare = available_memory_bytes() - sum(map(committed_bytes, self.loaded)) - needed
            if spare >= 0:
                return spare
            if not (idle := self._idle()):
                raise OutOfMemoryError(
                    f"It needs {-spare / 1e6:,.0f} MB more than the models in use leave. Try again "
                    "when they are idle, or give each a smaller cache with --kv-cache-bytes."
                )
            self._unload(idle[0], "another needs the memory")

    def _idle(self) -> list[ModelSlot]:
        """The models that may be unloaded, with the longest unused first."""
        loaded = (each for each in self._all() if each.entry and each.model)
        return sorted((each for each in loaded if not each.holders), key=lambda each: each.used_at)

    def _unload_idle(self, watch_memory: bool = False) -> None:
        if self._timer:
            self._timer.cancel()
        now = time.monotonic()
        for slot in self._idle():
            if slot.unload_when_idle:
                self._unload(slot, "it was asked to go")
            elif now - slot.used_at >= self._idle_timeout_s:
                self._unload(slot, "it is idle")
        if watch_memory and (idle := self._idle()) and available_memory_bytes() < _LOW_MEMORY_BYTES:
            self._unload(idle[0], "memory is short")
        if idle := self._idle():
            wait_s = min(_MEMORY_CHECK_S, idle[0].used_at + self._idle_timeout_s - now)
            self._timer = asyncio.get_running_loop().call_later(wait_s, self._unload_idle, True)

    def _unload(self, slot: ModelSlot, reason: str) -> None:
        model, slot.model, slot.unload_when_idle = slot.model, None, False
        if model:
            logger.info("Unloading %a: %s.", slot.name, reason)
            closing = asyncio.get_running_loop().run_in_executor(None, model.close)
            self._closing.add(closing)
            closing.add_done_callback(self._closing.discard)

    async def _wait_for_unloads(self) -> None:
        if self._closing:
            await asyncio.wait(self._closing)


def _refusal(name: str, error: SkipstoneError) -> ApiError:
    message = f"Cannot load {name!r}. {error}"
    if isinstance(error, OutOfMemoryError):
        return ApiError(503, message, code="out_of_memory", headers={"Retry-After": "5"})
    # Clients retry a 5xx, and no retry repairs a checkpoint.
    return ApiError(400, message, param="model", code="model_not_loadable")
