"""Lets the Python APIs load a chat model, an embedder or a reranker through one constructor."""

import weakref
from pathlib import Path
from typing import TYPE_CHECKING

from skipstone.errors import ConfigError, RequestError
from skipstone.load_options import LoadOptions
from skipstone.types import Progress

if TYPE_CHECKING:
    from skipstone.pooling.worker import LoadedPooler


class PoolerChoice:
    """Loads the model as an embedder or a reranker, if that is what it is.

    A decoder whose files say so may generate text as well, unless `task` has said otherwise.
    """

    def __init__(self, model: str | Path, options: LoadOptions, progress: Progress | None) -> None:
        self.pooler: LoadedPooler | None = None
        self._name, self._generates = model, True
        self._why_not = (
            f"{model} generates text, and gives no embeddings or scores. Choose an embedding model "
            "or a reranker, or if this one was trained as such, load it with `task` set to "
            '"embed" or "score". If an earlier download left out its sentence-transformers files, '
            "`skipstone pull` adds them."
        )
        has_drafter = options.speculate not in ("auto", "off")
        if options.task in ("embed", "score") or (options.task == "auto" and not has_drafter):
            self._load(model, options, progress)

    def require_pooler(self) -> "LoadedPooler":
        if self.pooler is None:
            raise RequestError(self._why_not, "model")
        return self.pooler

    def require_generation(self) -> None:
        if self.pooler and not self._generates:
            kind, method = ("an embedding model", "embed")
            if self.pooler.info.task == "score":
                kind, method = "a reranker", "score"
            raise RequestError(
                f"{self._name} is {kind}, and generates no text. Call `{method}`, or choose a "
                "chat model.",
                "model",
            )

    def _load(self, model: str | Path, options: LoadOptions, progress: Progress | None) -> None:
        from skipstone.backends import registry
        from skipstone.backends.forecast import fetch_model
        from skipstone.backends.pooling import OnlyGeneratesError
        from skipstone.checkpoint.reader import Checkpoint
        from skipstone.checkpoint.tasks import model_task

        if not isinstance(model, str | Path):
            raise ConfigError(f"`model` must be a name or a path, not {model!r}.")
        registry.check_options(options)
        try:
            folder = fetch_model(model, options, progress)
            if model_task(folder, options.task) == "generate":
                return
            from skipstone.pooling.loading import load_pooler
            from skipstone.pooling.worker import LoadedPooler

            self.pooler = LoadedPooler(str(model), load_pooler(model, options, progress=progress))
        except OnlyGeneratesError as error:
            self._why_not = error.cause
            return
        weakref.finalize(self, self.pooler.close)  # Its thread would keep it alive for good.
        self._generates = options.task == "auto" and Checkpoint(folder, pooling=True).can_generate
