"""Which function describes which `model_type`."""

from collections.abc import Callable, Mapping
from typing import Any

from skipstone.errors import ModelError
from skipstone.models.config import Config
from skipstone.models.graph import Graph
from skipstone.models.llama import llama

_ARCHITECTURES: dict[str, Callable[[Config, int | None], Graph]] = {"llama": llama}


def describe(config: Mapping[str, Any], max_model_len: int | None = None) -> Graph:
    """The graph of a model, from its config.json alone."""
    settings = Config(config)
    kind = settings.text("model_type")
    if kind not in _ARCHITECTURES:
        raise ModelError(
            f"The architecture {kind!r} is not supported. Choose a model whose config.json has the "
            f"model_type {' or '.join(map(repr, _ARCHITECTURES))}, such as "
            "HuggingFaceTB/SmolLM2-360M-Instruct."
        )
    return _ARCHITECTURES[kind](settings, max_model_len)
