"""What a stored model is served as. These functions read the disk, so they block."""

from dataclasses import replace
from pathlib import Path

from skipstone.backends import forecast
from skipstone.backends.pooling import OnlyGeneratesError, check_pooling
from skipstone.checkpoint.reader import Checkpoint
from skipstone.checkpoint.tasks import model_task
from skipstone.load_options import LoadOptions
from skipstone.protocols.pooling.tasks import CHAT, Kind
from skipstone.types import Progress


def model_kind(folder: Path, options: LoadOptions) -> Kind:
    """`options` are those that it would pool with. A decoder that cannot pool still generates."""
    if (task := model_task(folder, options.task)) == "generate" or options.task != "auto":
        return Kind(task)
    if not (checkpoint := Checkpoint(folder, pooling=True)).can_generate:
        return Kind(task)
    try:
        check_pooling(checkpoint, task, options)
    except OnlyGeneratesError:
        return CHAT
    return Kind(task, also_generates=True)


def fetch_any(
    source: str | Path, options: LoadOptions, pooling_options: LoadOptions, progress: Progress
) -> Path:
    """A model's folder. Before a download, it is vetted as whichever kind it turns out to be."""
    try:
        return forecast.fetch_model(source, options, progress, pooling_options)
    except OnlyGeneratesError:
        return forecast.fetch_model(source, replace(options, task="generate"), progress)
