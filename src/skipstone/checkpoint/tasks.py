"""Whether a model generates, embeds or scores, as its files say."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from skipstone.checkpoint.files import read_config
from skipstone.checkpoint.kinds import has_head, has_unpooled_head, is_encoder, label_count
from skipstone.checkpoint.reader import Checkpoint
from skipstone.checkpoint.sentence import modules
from skipstone.errors import ModelError
from skipstone.load_options import ModelTask, TaskOption


def model_task(folder: Path, asked: TaskOption = "auto") -> ModelTask:
    """What the model in a folder is for, unless one task is `asked` for. It reads no weights."""
    if asked != "auto":
        return asked
    config = read_config(modules.transformer_folder(folder))
    return _task(folder, config, lambda: Checkpoint(folder, pooling=True))


def checkpoint_task(checkpoint: Checkpoint, asked: TaskOption = "auto") -> ModelTask:
    if asked != "auto":
        return asked
    return _task(checkpoint.root, checkpoint.config, lambda: checkpoint)


def _task(root: Path, config: Mapping[str, Any], opened: Callable[[], Checkpoint]) -> ModelTask:
    """A model that has none of the tasks gets "generate", whose loader says what it is."""
    try:
        if listed := modules.read_modules(root):
            return modules.modules_task(listed, root)
    except ModelError:
        if is_encoder(config) or any(root.glob("*_Pooling")) or any(root.glob("*_LogitScore")):
            raise
        return "generate"
    if has_unpooled_head(config):
        return "generate"
    classifies = has_head(config, "ForSequenceClassification")
    if is_encoder(config):
        return "score" if classifies else "embed"
    # A decoder's class may be a leftover from training, so its tensors decide.
    if classifies:
        is_reranker = label_count(config) == 1 and not opened().tensors.has("lm_head.weight")
        return "score" if is_reranker else "generate"
    untied = config.get("tie_word_embeddings") is False
    return "embed" if untied and has_head(config, "Model") and opened().lacks_head else "generate"
