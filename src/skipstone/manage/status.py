"""Whether a stored model runs, as far as its config and headers show without loading it."""

from typing import Literal, NamedTuple

from skipstone.backends import registry
from skipstone.backends.draft_plan import check_drafter_config
from skipstone.backends.pooling import estimate_pooling
from skipstone.checkpoint import files
from skipstone.checkpoint.hub.describe import describe
from skipstone.checkpoint.hub.pending import is_adapter
from skipstone.checkpoint.kinds import check_kind, other_purpose
from skipstone.checkpoint.reader import Checkpoint
from skipstone.checkpoint.tasks import model_task
from skipstone.errors import SkipstoneError
from skipstone.load_options import LoadOptions
from skipstone.manage.inventory import StoredModel


class Status(NamedTuple):
    format: str | None = None
    quantization: str | None = None
    runs: Literal["native", "torch", "drafter", "adapter", "embedder", "reranker"] | None = None
    problem: str | None = None  # Why it does not run.


def status_of(model: StoredModel) -> Status:
    if model.problem or model.path is None:
        return Status(problem=model.problem)
    status = Status()
    try:
        if is_adapter(model.path):
            return Status("peft", runs="adapter")
        about = describe(model.path)
        status = Status(about.format, about.quantization)
        if files.SPECULATOR_KEY in about.config:
            check_drafter_config(about.config)
            return status._replace(runs="drafter")
        if model.path.is_dir() and (task := model_task(model.path)) != "generate":
            estimate_pooling(Checkpoint(model.path, pooling=True), task, LoadOptions())
            return status._replace(runs="embedder" if task == "embed" else "reranker")
        check_kind(str(model.path), about.config)
        if other_purpose(about.config, model.path):
            Checkpoint(model.path)  # It raises if there is no LM head.
        native, torch = LoadOptions(backend="native"), LoadOptions(backend="torch")
        if not registry.seems_runnable(about.config, native):
            if registry.seems_runnable(about.config, torch):
                return status._replace(runs="torch")
            registry.choose_backend(about.config, native)  # It raises, and says why.
        return status._replace(runs="native")
    except SkipstoneError as error:
        return status._replace(problem=str(error))
