"""vLLM's `tokenizer` argument, which names another model to take the tokenizer from."""

import logging
import os
from pathlib import Path

from skipstone.checkpoint.hub.names import LocalName, OllamaName, parse_name
from skipstone.errors import ConfigError

_log = logging.getLogger("skipstone")


def check_tokenizer(tokenizer: str | Path | None, model: str | Path | None, setting: str) -> None:
    """vLLM asks for the original's tokenizer beside a GGUF file, so that alone is no error."""
    if tokenizer is None or os.path.realpath(str(tokenizer)) == os.path.realpath(str(model)):
        return
    if model is None or not _names_gguf(model):
        raise ConfigError(
            f"A model runs with its own tokenizer, so {setting} must name the model. Leave it out, "
            "or copy the other's files into the model's folder."
        )
    _log.warning("%s is not read: a GGUF file holds its own tokenizer and chat template.", setting)


def _names_gguf(model: str | Path) -> bool:
    name = parse_name(model)
    if isinstance(name, OllamaName) or name.label:
        return True
    return isinstance(name, LocalName) and name.path.is_file()
