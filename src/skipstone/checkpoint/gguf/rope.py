"""The rope_parameters of config.json, from a GGUF file's settings and its tensors of factors."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from skipstone.checkpoint.gguf.header import TensorInfo, damaged_error
from skipstone.checkpoint.gguf.metadata import Metadata

ReadVector: TypeAlias = Callable[[TensorInfo], list[float]]

# Each holds a divisor for each frequency.
FREQS, LONG, SHORT = "rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"
_YARN_KEYS = {
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_attn_factor": "attention_factor",
    "yarn_log_multiplier": "mscale_all_dim",
}
_TRAINED = "rope.scaling.original_context_length"


def rope_parameters(
    settings: Metadata,
    tensors: Mapping[str, TensorInfo],
    read: ReadVector | None,
    base: float,
    pairs: int,
) -> dict[str, Any]:
    def divisors(name: str) -> list[float]:
        info = tensors.get(name)
        fits = info and info.shape == (pairs,) and info.type == "F32"
        values = [] if not (info and fits) else read(info) if read else [1.0] * pairs
        if not values or not all(0 < value < 1e38 for value in values):
            raise damaged_error(settings.name, f"{name} is not {pairs} positive numbers")
        return values

    if (base := settings.number("rope.freq_base", base)) <= 1:
        raise settings.error("rope.freq_base", "must be over 1")
    rope = {"rope_theta": base} | _scaling(settings)
    if not {FREQS, LONG, SHORT} & tensors.keys():
        return rope
    if rope["rope_type"] != "default":
        raise settings.unsupported("scales RoPE in two ways at once")
    # Llama 3's scaling is stored as its result. That is LongRoPE with one set of factors.
    long, short = (divisors(FREQS if FREQS in tensors else name) for name in (LONG, SHORT))
    return rope | {
        "rope_type": "longrope",
        "long_factor": long,
        "short_factor": short,
        "original_max_position_embeddings": _trained_length(settings),
        "attention_factor": settings.number("rope.scaling.attn_factor", 1),
    }


def _scaling(settings: Metadata) -> dict[str, Any]:
    """Ollama writes an empty type and zeros for what a model does not set."""
    kind = settings.text("rope.scaling.type", "linear")
    if kind not in ("", "none", "default", "linear", "yarn", "longrope"):
        raise settings.error("rope.scaling.type", "must be none, linear, yarn or longrope")
    if kind not in ("linear", "yarn") or settings.get("rope.scaling.factor", 0) in (0, 1):
        return {"rope_type": "default"}
    rope: dict[str, Any] = {"rope_type": kind, "factor": settings.number("rope.scaling.factor")}
    if kind == "yarn":
        rope["original_max_position_embeddings"] = _trained_length(settings)
        for key, name in _YARN_KEYS.items():
            if settings.get(f"rope.scaling.{key}"):
                rope[name] = settings.number(f"rope.scaling.{key}")
        if "mscale_all_dim" in rope:
            rope["mscale"] = 1.0
        if "rope.scaling.yarn_truncate" in settings:
            rope["truncate"] = settings.flag("rope.scaling.yarn_truncate", True)
    return rope


def _trained_length(settings: Metadata) -> int:
    return settings.count(_TRAINED, 0) or settings.size("context_length")
