"""The modules that may follow the Transformer, each read from its config.json."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeAlias, cast, get_args

from skipstone.checkpoint.config import Config
from skipstone.checkpoint.files import CONFIG, read_json
from skipstone.checkpoint.sentence.modules import MODULES, REMEDY, Module
from skipstone.errors import ModelError
from skipstone.graph.encoder.values import PoolingMode

Activation: TypeAlias = Literal["Identity", "Tanh", "ReLU", "GELU"]

# In older versions each mode is a flag. Several are joined in this order.
_MODE_FLAGS: dict[str, PoolingMode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_VECTOR = "sentence_embedding"  # What the library calls a text's pooled vector.


@dataclass(frozen=True)
class Pooling:
    modes: tuple[PoolingMode, ...]
    include_prompt: bool = True


@dataclass(frozen=True)
class Dense:
    folder: Path
    inputs: int
    outputs: int
    bias: bool
    activation: Activation
    residual: bool
    gives_scores: bool


@dataclass(frozen=True)
class LayerNorm:
    folder: Path


@dataclass(frozen=True)
class Normalize:
    pass


@dataclass(frozen=True)
class LogitScore:
    """The logit of one token after the prompt, less that of another."""

    true_token_id: int
    false_token_id: int | None


Stage: TypeAlias = Pooling | Dense | LayerNorm | Normalize | LogitScore


class Settings(Config):
    """The values of a JSON file, whose errors name that file."""

    def __init__(self, root: Path, name: str, *, optional: bool = False) -> None:
        self.file = file = root / name
        self.values = {} if optional and not file.exists() else read_json(file, REMEDY)
        super().__init__(self.values, file=name)


def torch_class(settings: Config, key: str, allowed: tuple[str, ...], default: str) -> str:
    """The name of one of torch.nn's classes, which the file gives with its module."""
    path = settings.text(key, f"torch.{default}")
    if not path.startswith("torch.") or (name := path.rpartition(".")[2]) not in allowed:
        raise settings.error(key, f"must be one of torch.nn's {', '.join(allowed)}")
    return name


def read_stage(root: Path, module: Module) -> Stage | None:
    """None for a module that does nothing after training."""
    file = module.file(CONFIG)
    match module.kind:
        case "Pooling":
            return _pooling(Settings(root, file))
        case "Dense":
            return _dense(Settings(root, file))
        case "LayerNorm":
            return LayerNorm(root / module.path)
        case "Normalize":  # Older versions save no file for it, and so the Hub has no folder.
            _require_vector(Settings(root, file, optional=True), _VECTOR)
            return Normalize()
        case "LogitScore":
            settings = Settings(root, file)
            false = settings.count("false_token_id") if "false_token_id" in settings else None
            return LogitScore(settings.count("true_token_id"), false)
        case "Dropout":
            return None
    raise unknown_module_error(root, module)


def unknown_module_error(root: Path, module: Module) -> ModelError:
    return ModelError(
        f"{root / MODULES} lists the module {module.type!a:.120}, which Skipstone does not run in "
        "that place. It runs a Transformer, followed by LogitScore, or by Pooling and any of "
        "Dense, LayerNorm and Normalize. Choose another model."
    )


def _pooling(settings: Settings) -> Pooling:
    named = settings.values.get("pooling_mode")
    if named is None:
        named = [mode for key, mode in _MODE_FLAGS.items() if settings.flag(key, False)] or "mean"
    modes, known = named if isinstance(named, list) else [named], get_args(PoolingMode)
    if not 0 < len(modes) <= len(known) or any(mode not in known for mode in modes):
        raise settings.error("pooling_mode", f"must be one or more of {', '.join(known)}")
    return Pooling(
        cast(tuple[PoolingMode, ...], tuple(modes)), settings.flag("include_prompt", True)
    )


def _dense(settings: Settings) -> Dense:
    output = _require_vector(settings, _VECTOR, "scores")
    activation = torch_class(settings, "activation_function", get_args(Activation), "Tanh")
    return Dense(
        settings.file.parent,
        settings.size("in_features"),
        settings.size("out_features"),
        settings.flag("bias", True),
        cast(Activation, activation),
        settings.flag("use_residual", False),
        gives_scores=output == "scores",
    )


def _require_vector(settings: Settings, *outputs: str) -> str:
    """Refuse a module that works on each token's vector, as ColBERT's do. Gives its output."""
    if settings.text("module_input_name", _VECTOR) != _VECTOR:
        raise settings.error("module_input_name", f"must be {_VECTOR}")
    if (output := settings.text("module_output_name", _VECTOR)) not in outputs:
        raise settings.error("module_output_name", f"must be {' or '.join(outputs)}")
    return output
