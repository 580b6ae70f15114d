"""Which back end runs a model, from its config.json alone. Choosing imports no torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, Literal

from skipstone.errors import ConfigError, ModelError
from skipstone.load_options import LoadOptions
from skipstone.models.architectures import describe

_INSTALL = "run this in Skipstone's folder: pip install '.[torch]'"


@dataclass(frozen=True)
class Choice:
    backend: Literal["native", "torch"]
    why: str = ""  # For "auto": the sentences that say why the native back end will not do.


def choose_backend(config: Mapping[str, Any], options: LoadOptions) -> Choice:
    if options.needs_torch:
        if not _has_torch():
            raise ConfigError(f"The PyTorch back end is not installed. To add it, {_INSTALL}")
        why = f"Only PyTorch runs on {options.device}." if options.backend == "auto" else ""
        return Choice("torch", why)
    try:
        describe(config)
    except ModelError as error:
        if options.backend == "native":
            raise
        if not _has_torch():
            raise ModelError(f"{error} Or, to try it on PyTorch, {_INSTALL}") from error
        why = f"The native back end says: {str(error).split('. ')[0].rstrip('.')}."  # No remedy.
        options.check_for_torch(why)
        return Choice("torch", why)
    return Choice("native")


def check_config(config: Mapping[str, Any], options: LoadOptions) -> None:
    """Refuse a model that cannot run, before its weights are downloaded."""
    choice = choose_backend(config, options)
    if choice.backend == "torch":
        from skipstone.backends.torch.loading import check_architecture

        try:
            check_architecture(config, options.trust_remote_code)
        except ModelError as error:
            raise ModelError(f"{error} {choice.why}".rstrip()) from error


def seems_runnable(config: Mapping[str, Any], options: LoadOptions) -> bool:
    """A quick guess, for lists of models, which must not wait for transformers to be imported."""
    try:
        if choose_backend(config, options).backend == "native":
            return True
    except (ConfigError, ModelError):
        return False
    causal = any(kind in str(config.get("architectures")) for kind in ("CausalLM", "LMHeadModel"))
    return causal and (options.trust_remote_code or "auto_map" not in config)


def _has_torch() -> bool:
    return all(find_spec(name) for name in ("torch", "transformers"))
