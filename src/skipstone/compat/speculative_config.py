"""vLLM's `speculative_config`, as a value of `speculate`."""

from collections.abc import Mapping

from skipstone.errors import ConfigError

_NGRAM_METHODS = ("ngram", "[ngram]", "ngram_gpu", "suffix")
_MODEL_METHODS = (None, "draft_model", "eagle3")


def from_speculative_config(config: object, setting: str) -> str:
    """Draft lengths and limits are ignored, since the engine chooses them at every step."""
    if isinstance(config, Mapping):
        method, model = config.get("method"), config.get("model")
        # "auto" drafts with a checkpoint's own prediction head, where it has one.
        if method in (*_NGRAM_METHODS, "mtp") or (method is None and model in _NGRAM_METHODS):
            return "auto"
        if method in _MODEL_METHODS and isinstance(model, str) and model:
            revision = config.get("revision")
            return f"{model}@{revision}" if revision else model
    raise ConfigError(
        f'Skipstone cannot honour this {setting}. Give the method "ngram", "suffix" or "mtp"; '
        'or a "model", with the method "eagle3" or "draft_model".'
    )
