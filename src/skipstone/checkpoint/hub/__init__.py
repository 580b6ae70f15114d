"""From a model's name to its folder: a path, the Hugging Face Hub, or Ollama's store."""

from skipstone.checkpoint.hub.cache import cached_models, hub_cache
from skipstone.checkpoint.hub.resolve import (
    fetch,
    fetch_adapter,
    fetch_code,
    pinned_adapter_name,
    pinned_name,
    resolve_model,
)

__all__ = [
    "cached_models",
    "fetch",
    "fetch_adapter",
    "fetch_code",
    "hub_cache",
    "pinned_adapter_name",
    "pinned_name",
    "resolve_model",
]
