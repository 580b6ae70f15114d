"""The `quantization_config` in config.json: what it says of the weights, or why they cannot run.

Which layers are quantized, and how, is told by their tensors. So lists of targets and of ignored
layers are not read, and neither are schemes for activations or the KV cache, which are not applied.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from skipstone.checkpoint.config import Config
from skipstone.errors import ModelError

_FP8_BLOCK = (128, 128)
_MX_BLOCK = (1, 32)
_GPTQ_BITS = (2, 3, 4, 8)
_COMPRESSED_FORMATS = (
    "dense",
    "float-quantized",
    "int-quantized",
    "mixed-precision",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "pack-quantized",
)
_MODELOPT_ALGORITHMS = (
    "FP8",
    "FP8_PB_WO",
    "FP8_PER_CHANNEL_PER_TOKEN",
    "MIXED_PRECISION",
    "MXFP8",
    "NVFP4",
    "W4A16_NVFP4",
)


@dataclass(frozen=True)
class Scheme:
    """The default is for a config that declares none, as ModelOpt's older exports do not."""

    method: str | None = None
    bits: tuple[int, ...] = ()  # The widths that integer codes may have.
    # The outputs and inputs that may share a scale, besides a row and the whole matrix.
    blocks: tuple[tuple[int, int], ...] = (_FP8_BLOCK, _MX_BLOCK)
    # For GPTQ:
    symmetric: bool = False  # Every zero point is the middle code.
    reordered: bool = False  # A group's inputs are scattered over the row, as g_idx says.
    zero_points_minus_one: bool = False  # Version 1 of the format.

    @property
    def title(self) -> str:
        """What users call a model whose codes run as they are. Of ModelOpt's, only NVFP4's do."""
        if self.method is None or self.method == "modelopt":
            return "NVFP4"
        return self.method if self.method == "compressed-tensors" else self.method.upper()


def declared_quantization(config: Mapping[str, Any]) -> Config | None:
    """The section that says that the weights are quantized, if there is one."""
    # transformers also obeys a nested section. MLX writes "quantization", and early releases of
    # compressed-tensors wrote "compression_config".
    nested = [(f"{name}.", part) for name, part in config.items() if isinstance(part, dict)]
    places = [("", config, "quantization"), ("", config, "compression_config")]
    places[:0] = [(path, part, "quantization_config") for path, part in [("", config), *nested]]
    sections = (Config(part, path).section(key) for path, part, key in places if part.get(key))
    return next(sections, None)


def read_scheme(config: Mapping[str, Any]) -> Scheme:
    """Raises unless weights that are quantized as this config says can run."""
    settings = declared_quantization(config)
    if settings is None:
        return Scheme()
    method = settings.text("quant_method", "").lower() or _unnamed_method(settings, config)
    if method not in _READERS:
        raise unsupported(f"{method!r:.80}")
    return _READERS[method](settings)


def unsupported(what: str) -> ModelError:
    return ModelError(
        f"This model is quantized with {what}, which Skipstone cannot run. Use its original "
        "checkpoint, or one in GGUF, AWQ, GPTQ, FP8 or compressed-tensors."
    )


def _unnamed_method(settings: Config, config: Mapping[str, Any]) -> str:
    if "quant_algo" in settings:
        return "modelopt"
    if "load_in_4bit" in settings or "load_in_8bit" in settings:
        return "bitsandbytes"
    if "config_groups" in settings or "sparsity_config" in settings:
        return "compressed-tensors"
    raise unsupported("MLX" if config.get("quantization") else "a method that it does not name")


def _gptq(settings: Config) -> Scheme:
    layout = settings.text("checkpoint_format", settings.text("format", "gptq")).lower()
    layout = "marlin" if settings.flag("is_marlin_format", False) else layout
    if layout not in ("gptq", "gptq_v2"):
        raise unsupported(f"GPTQ in the layout {layout!r:.80}")
    layers = _layer_settings(settings, "GPTQ", _GPTQ_BITS)
    # With static groups, the columns were quantized out of order but their groups are in order.
    static = any(s.flag("static_groups", False) for s in (settings, settings.section("meta")))
    return Scheme(
        "gptq",
        bits=_GPTQ_BITS,
        blocks=tuple(_groups(layers)),
        symmetric=settings.flag("sym", False) and all(s.flag("sym", True) for s in layers),
        reordered=not static and any(s.flag("desc_act", False) for s in layers),
        zero_points_minus_one=layout == "gptq",
    )


def _awq(settings: Config) -> Scheme:
    layouts = [settings.text(key, "gemm") for key in ("version", "format", "checkpoint_format")]
    if settings.text("backend", "").lower() == "llm-awq":
        layouts.append("llm-awq")
    for layout in layouts:
        if layout.lower() != "gemm":
            raise unsupported(f"AWQ in the layout {layout!r:.80}")
    return Scheme("awq", bits=(4,), blocks=tuple(_groups(_layer_settings(settings, "AWQ", (4,)))))


def _layer_settings(settings: Config, title: str, widths: tuple[int, ...]) -> list[Config]:
    """The model's settings, and those that GPTQModel overrides for some layers."""
    if "rotation" in settings:
        raise unsupported(f"{title} and a rotation that is applied at run time")
    if settings.section("adapter"):
        raise unsupported(f"{title} and an EoRA adapter")
    if (words := settings.text("pack_dtype", "int32")) != "int32":
        raise unsupported(f"{title} in words of {words!r:.80}")
    layers = [settings.with_defaults(group_size=128), *settings.section("dynamic").sections()]
    for layer in layers:
        if (bits := layer.size("bits", 4)) not in widths:
            raise unsupported(f"{title} in {bits} bits")
    return layers


def _groups(layers: list[Config]) -> Iterator[tuple[int, int]]:
    for layer in layers:
        if (group := layer.integer("group_size", -1)) > 0:  # With -1 a row is one group.
            yield 1, group


def _fp8(settings: Config) -> Scheme:
    if "weight_scale_semantics" in settings:  # Its weight_scale_inv divides, unlike all others.
        raise unsupported("GPTQModel's own form of FP8")
    if "weight_block_size" not in settings:
        return Scheme("fp8")
    return Scheme("fp8", blocks=(_block(settings, "weight_block_size"),))


def _modelopt(settings: Config) -> Scheme:
    for layer in (settings, *settings.section("quantized_layers").sections()):
        if (algorithm := layer.text("quant_algo", "FP8").upper()) not in _MODELOPT_ALGORITHMS:
            raise unsupported(f"ModelOpt's {algorithm!r:.80}")
    return Scheme("modelopt")


def _compressed_tensors(settings: Config) -> Scheme:
    groups = settings.section("config_groups").sections()
    for section in (settings, *groups):
        if (layout := section.text("format", "dense")) not in _COMPRESSED_FORMATS:
            raise unsupported(f"compressed-tensors in the format {layout!r:.80}")
    if (sparsity := settings.section("sparsity_config").text("format", "dense")) != "dense":
        raise unsupported(f"compressed-tensors in the sparse format {sparsity!r:.80}")
    for transform in settings.section("transform_config").section("config_groups").sections():
        # Only these two places are folded into the stored weights.
        places = {step.text("location") for step in transform.listed_sections("apply")}
        if not places <= {"weight_input", "weight_output"}:
            raise unsupported("transforms that are applied at run time, as in QuIP and SpinQuant")
    bits: list[int] = []
    blocks: list[tuple[int, int]] = []
    for weights in filter(None, (group.section("weights") for group in groups)):
        kind, width = weights.text("type", "int"), weights.size("num_bits", 8)
        if width not in {"int": range(2, 9), "float": (4, 8)}.get(kind, ()):
            raise unsupported(f"compressed-tensors in {width} bits of the type {kind!r:.80}")
        bits += [width] if kind == "int" else []
        blocks += _groups([weights])
        blocks += [_block(weights, "block_structure")] if "block_structure" in weights else []
    return Scheme("compressed-tensors", tuple(bits), tuple(blocks))


def _block(settings: Config, key: str) -> tuple[int, int]:
    sizes = settings.items(key, int)
    if len(sizes) != 2 or min(sizes) < 1:
        raise settings.error(key, "must be a list of two positive integers")
    return sizes[0], sizes[1]


_READERS: dict[str, Callable[[Config], Scheme]] = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": _fp8,
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": lambda _: Scheme("mxfp4"),
    "mxfp8": _fp8,
}
