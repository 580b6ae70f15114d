"""The frequencies of rotary position embeddings, in each of the ways that configs scale them.

Powers and logarithms go through `decimal`, whose results are the same on every machine. libm's are
not, and one bit of a frequency would change the logits.
"""

import math
from decimal import Context, Decimal

from skipstone.checkpoint.config import Config
from skipstone.graph.values import Frequencies

_EXACT = Context(prec=25)
_KINDS = ("default", "linear", "dynamic", "llama3", "yarn", "longrope")
_SHARE = "partial_rotary_factor"
_WIDEST_HEAD = 4096  # Far above any model's. A mistyped width would otherwise compute for hours.


def read_frequencies(config: Config, dim: int, max_model_len: int | None) -> Frequencies:
    """For heads that are `dim` wide. Only LongRoPE depends on `max_model_len`."""
    if dim > _WIDEST_HEAD:
        raise config.error("head_dim", f"must be at most {_WIDEST_HEAD}")
    # Older files keep the base at the top level, and the rest under rope_scaling.
    rope = config.section("rope_scaling") or config.section("rope_parameters")
    kind_key = "rope_type" if "rope_type" in rope else "type"
    kind = rope.text(kind_key, "default")
    if kind in ("su", "yarn") and "long_factor" in rope:  # Its names in early Phi-3 files.
        kind = "longrope"
    if kind not in _KINDS:
        raise rope.error(kind_key, f"must be one of {', '.join(_KINDS)}")
    holders = (rope, config, config.section("rope_parameters"))
    holder = next((one for one in holders if "rope_theta" in one), config)
    log_base = _log(holder.number("rope_theta", 10_000))
    if log_base <= 0:
        raise holder.error("rope_theta", "must be over 1")
    holder = next((one for one in holders if _SHARE in one), config)
    share = holder.number(_SHARE, 1)
    dim = int(dim * share)
    if share > 1 or dim % 2 or not dim:
        raise holder.error(_SHARE, "must select an even number of a head's dimensions")
    plain = [float(_EXACT.exp(Decimal(-log_base * i / dim))) for i in range(0, dim, 2)]
    context = config.size("max_position_embeddings", 2048)
    key = "original_max_position_embeddings"
    trained = config.size(key, rope.size(key, context))

    match kind:
        case "linear":
            return Frequencies(tuple(f / rope.number("factor") for f in plain), 1.0, context)
        case "llama3":
            return Frequencies(tuple(_llama3(f, rope, trained) for f in plain), 1.0, context)
        case "yarn":
            return _yarn(plain, log_base, rope, trained, context)
        case "longrope":
            # transformers switches when a sequence outgrows `trained`, which would make a
            # position's logits depend on what follows it. Here the longest allowed one decides.
            stretches = "long_factor" if (max_model_len or context) > trained else "short_factor"
            scaled = (
                f / s for f, s in zip(plain, rope.numbers(stretches, len(plain)), strict=True)
            )
            stretch = max(1.0, rope.number("factor", context / trained))
            factor = math.sqrt(1 + _log(stretch) / _log(max(2, trained)))
            return Frequencies(tuple(scaled), rope.number("attention_factor", factor), context)
    # Dynamic scaling only starts past `context`, and it too depends on what follows.
    return Frequencies(tuple(plain), 1.0, context)


def _llama3(frequency: float, rope: Config, trained: int) -> float:
    """Slow the waves that turned only a few times in training, and blend those in between."""
    turns = trained * frequency / math.tau
    kept = _ramp(turns, rope.number("low_freq_factor"), rope.number("high_freq_factor"))
    return frequency * (kept + (1 - kept) / rope.number("factor"))


def _yarn(
    plain: list[float], log_base: float, rope: Config, trained: int, context: int
) -> Frequencies:
    stretch = rope.number("factor", context / trained)

    def pair_that_turns(times: float) -> float:
        return len(plain) * _log(trained / (times * math.tau)) / log_base

    low = pair_that_turns(rope.number("beta_fast", 32))
    high = pair_that_turns(rope.number("beta_slow", 1))
    if rope.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * len(plain) - 1)
    slowed = (_ramp(pair, low, high) for pair in range(len(plain)))
    scaled = tuple(f * (1 - s + s / stretch) for f, s in zip(plain, slowed, strict=True))

    def sharpening(strength: float) -> float:
        return 1 + 0.1 * strength * _log(max(1.0, stretch))

    factor = sharpening(1)
    if "mscale" in rope and "mscale_all_dim" in rope:
        factor = sharpening(rope.number("mscale")) / sharpening(rope.number("mscale_all_dim"))
    longest = max(context, int(trained * stretch))
    return Frequencies(scaled, rope.number("attention_factor", factor), longest)


def _ramp(x: float, low: float, high: float) -> float:
    return 0.0 if x <= low else 1.0 if x >= high else (x - low) / (high - low)


def _log(x: float) -> float:
    return float(_EXACT.ln(Decimal(x)))
