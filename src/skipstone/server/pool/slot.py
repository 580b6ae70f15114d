"""The pool's record of one model."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from skipstone.protocols.pooling.tasks import ServedModel
from skipstone.server.pool.catalog import CatalogEntry
from skipstone.types import Progress


@dataclass(eq=False)
class ModelSlot:
    """A model that the pool knows, whether or not it is loaded."""

    name: str
    entry: CatalogEntry | None  # None for a model that stays loaded.
    model: ServedModel | None = None
    loading: asyncio.Task[ServedModel] | None = None
    watchers: list[Progress] = field(default_factory=list)
    holders: int = 0
    used_at: float = 0.0
    unload_when_idle: bool = False
    adapter_path: str | None = None  # For an adapter of the resident model, as it was given.
    # A decoder that embeds or reranks may also generate. For that it is loaded a second time,
    # at its first such request, under this record. The two records are the model's `sides`.
    generator: "ModelSlot | None" = None
    loader: Callable[[Progress], ServedModel] | None = None  # For a generator with no `entry`.

    @property
    def ready(self) -> ServedModel | None:
        """A dead engine counts as unloaded, if it can be loaded again."""
        model = self.model
        return model if model and (model.alive or self.entry is None) else None

    @property
    def sides(self) -> list["ModelSlot"]:
        return [self, self.generator] if self.generator else [self]

    def add_generator(self) -> "ModelSlot":
        """The `generator` record, made if need be, and kept at the same commit as this one."""
        self.generator = self.generator or ModelSlot(self.name, None)
        self.generator.entry = self.entry and replace(self.entry, generating=True)
        return self.generator
