"""The frequencies of rotary position embeddings, in each of the ways that configs scale them.

Powers and logarithms go through `decimal`, whose results are the same on every machine. libm's are
not, and one bit of a frequency would change the logits.
"""

import math
from decimal import Context, Decimal

from skipstone.checkpoint.config import Config
from skipstone.graph.values import RopeFrequencies

_EXACT = Context(prec=25)
_KINDS = ("default", "linear", "dynamic", "llama3", "yarn", "longrope", "proportional")
_PARTIAL_KEY = "partial_rotary_factor"
_MAX_HEAD_DIM = 4096  # Far above any model's. A mistyped width would otherwise compute for hours.


def read_rope(config: Config, dim: int, max_model_len: int | None) -> RopeFrequencies:
    """For heads that are `dim` wide. Only LongRoPE depends on `max_model_len`."""
    if dim > _MAX_HEAD_DIM:
        raise config.error("head_dim", f"must be at most {_MAX_HEAD_DIM}")
    rope = _rope_section(config)
    kind_key = "rope_type" if "rope_type" in rope else "type"
    kind = rope.text(kind_key, "default")
    if kind in ("su", "yarn") and "long_factor" in rope:  # Its names in early Phi-3 files.
        kind = "longrope"
    if kind not in _KINDS:
        raise rope.error(kind_key, f"must be one of {', '.join(_KINDS)}")
    sections = (rope, config, config.section("rope_parameters"))
    section = next((one for one in sections if "rope_theta" in one), config)
    log_base = _log(section.number("rope_theta", 10_000))
    if log_base <= 0:
        raise section.error("rope_theta", "must be over 1")
    section = next((one for one in sections if _PARTIAL_KEY in one), config)
    share = section.number(_PARTIAL_KEY, 1)
    rotated = int(dim * share)
    if share > 1 or (rotated % 2 and kind != "proportional") or not rotated:
        raise section.error(_PARTIAL_KEY, "must select an even number of a head's dimensions")
    dim = dim if kind == "proportional" else rotated
    plain = [float(_EXACT.exp(Decimal(-log_base * i / dim))) for i in range(0, dim, 2)]
    context = config.size("max_position_embeddings", 2048)
    key = "original_max_position_embeddings"
    trained = config.size(key, rope.size(key, context))

    match kind:
        case "linear":
            return RopeFrequencies(tuple(f / rope.number("factor") for f in plain), 1.0, context)
        case "proportional":
            # The pairs and frequencies are those of a whole head, but only the fastest pairs turn.
            turning = [f / rope.number("factor", 1) for f in plain[: rotated // 2]]
            return RopeFrequencies((*turning, *[0.0] * (len(plain) - len(turning))), 1.0, context)
        case "llama3":
            return RopeFrequencies(tuple(_llama3(f, rope, trained) for f in plain), 1.0, context)
        case "yarn":
            return _yarn(plain, log_base, rope, trained, context)
        case "longrope":
            # transformers switches when a sequence outgrows `trained`, which would make a
            # position's logits depend on what follows it. Here the longest allowed one decides.
            key = "long_factor" if (max_model_len or context) > trained else "short_factor"
            scaled = (f / s for f, s in zip(plain, rope.numbers(key, len(plain)), strict=True))
            scale = max(1.0, rope.number("factor", context / trained))
            factor = math.sqrt(1 + _log(scale) / _log(max(2, trained)))
            return RopeFrequencies(tuple(scaled), rope.number("attention_factor", factor), context)
    # Dynamic scaling only starts past `context`, and it too depends on what follows.
    return RopeFrequencies(tuple(plain), 1.0, context)


def interleaved_axes(config: Config, frequencies: RopeFrequencies) -> tuple[int, ...]:
    """M-RoPE's three axes take the frequencies in turn, until each has its share of them."""
    rope = _rope_section(config)
    shares = rope.items("mrope_section", int) or [11, 11, 10]
    if len(shares) < 3:
        raise rope.error("mrope_section", "must give a number for each of the three axes")
    pairs = range(len(frequencies.inv_freq))
    return tuple(pair % 3 if pair // 3 < shares[pair % 3] else 0 for pair in pairs)


def _rope_section(config: Config) -> Config:
    # Older files keep the base at the top level, and the rest under rope_scaling.
    return config.section("rope_scaling") or config.section("rope_parameters")


def _llama3(frequency: float, rope: Config, trained: int) -> float:
    """Scale the low frequencies, keep the high ones, and interpolate those in between."""
    turns = trained * frequency / math.tau
    kept = _ramp(turns, rope.number("low_freq_factor"), rope.number("high_freq_factor"))
    return frequency * (kept + (1 - kept) / rope.number("factor"))


def _yarn(
    plain: list[float], log_base: float, rope: Config, trained: int, context: int
) -> RopeFrequencies:
    scale = rope.number("factor", context / trained)

    def correction_dim(times: float) -> float:
        return len(plain) * _log(trained / (times * math.tau)) / log_base

    low = correction_dim(rope.number("beta_fast", 32))
    high = correction_dim(rope.number("beta_slow", 1))
    if rope.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * len(plain) - 1)
    ramp = (_ramp(pair, low, high) for pair in range(len(plain)))
    scaled = tuple(f * (1 - s + s / scale) for f, s in zip(plain, ramp, strict=True))

    def mscale(strength: float) -> float:
        return 1 + 0.1 * strength * _log(max(1.0, scale))

    factor = mscale(1)
    if "mscale" in rope and "mscale_all_dim" in rope:
        factor = mscale(rope.number("mscale")) / mscale(rope.number("mscale_all_dim"))
    longest = max(context, int(trained * scale))
    return RopeFrequencies(scaled, rope.number("attention_factor", factor), longest)


def _ramp(x: float, low: float, high: float) -> float:
    return 0.0 if x <= low else 1.0 if x >= high else (x - low) / (high - low)


def _log(x: float) -> float:
    return float(_EXACT.ln(Decimal(x)))
