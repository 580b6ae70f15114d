"""Codes that are small floats: FP8, and FP4 as NVFP4 and MXFP4 store it."""

from skipstone.checkpoint.schemes.config import Scheme
from skipstone.checkpoint.schemes.matrix import SCALE_TYPES, Array, CodedMatrix, Layer, unpack
from skipstone.checkpoint.schemes.scales import ScaleGrid
from skipstone.storage.safetensors import TYPES

FP8_TYPES = ("F8_E4M3", "F8_E5M2")
_EXPONENT_TYPES = ("U8", "F8_E8M0")  # Byte b stands for 2^(b - 127).
# Twice the values of E2M1, which makes them integers. So the scales are halved.
_FP4_TABLE = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
_NVFP4_GROUP, _MXFP4_GROUP = 16, 32


class Fp8Matrix(CodedMatrix):
    """Despite its name, weight_scale_inv multiplies the codes, just as weight_scale does."""

    title = "FP8"
    bits = 8
    scale_type = "f32"
    runs_as_stored = False

    def __init__(self, layer: Layer, scheme: Scheme) -> None:
        super().__init__(layer)
        self._weight = layer.require("weight", FP8_TYPES, None, None)
        self.shape = self._weight.shape[0], self._weight.shape[1]
        part = "weight_scale_inv" if layer.get("weight_scale_inv") else "weight_scale"
        dtypes = (*SCALE_TYPES, *_EXPONENT_TYPES)
        self._grid = ScaleGrid(layer, part, dtypes, self.shape, scheme.blocks)
        self.group = self._grid.block[1]

    def codes(self, rows: range) -> Array:
        return self.layer.load(self._weight.rows(rows)).view("u1")

    def scales(self, rows: range) -> Array:
        import ml_dtypes

        scales = self._grid.read(rows)
        if self._grid.stored.dtype in _EXPONENT_TYPES:
            scales = scales.view(ml_dtypes.float8_e8m0fnu)
        return scales.astype("f4")

    def values(self) -> Array:
        import ml_dtypes  # noqa: F401 (teaches NumPy the types)
        import numpy as np

        return np.arange(256, dtype=np.uint8).view(TYPES[self._weight.dtype][0]).astype("f4")


class Fp4Matrix(CodedMatrix):
    """Each byte holds two codes, the earlier in its low half.

    MXFP4 has a power of two for every 32 inputs. NVFP4 has an FP8 scale for every 16, and one
    more scale for the whole matrix.
    """

    bits = 4
    table = _FP4_TABLE

    def __init__(self, layer: Layer) -> None:
        super().__init__(layer)
        if layer.get("weight_blocks"):  # gpt-oss gives each group's bytes an axis of their own.
            self._weight = layer.require("weight_blocks", ["U8"], None, None, _MXFP4_GROUP // 2)
            outputs, inputs = self._weight.shape[0], self._weight.shape[1] * _MXFP4_GROUP
            part = "weight_scales"
        else:
            codes = "weight_packed" if layer.get("weight_packed") else "weight"
            self._weight = layer.require(codes, ["U8"], None, None)
            outputs, inputs = self._weight.shape[0], 2 * self._weight.shape[1]
            part = "weight_scale"
        self.shape = outputs, inputs
        is_mx = layer.require(part, (*_EXPONENT_TYPES, "F8_E4M3")).dtype in _EXPONENT_TYPES
        self.title, self.group = ("MXFP4", _MXFP4_GROUP) if is_mx else ("NVFP4", _NVFP4_GROUP)
        self.scale_type = "e8m0" if is_mx else "f32"
        if inputs % self.group:
            raise layer.misshapen(part)
        self._scales = layer.require(part, TYPES, outputs, inputs // self.group)
        # compressed-tensors divides by its global scale, and ModelOpt multiplies by its own.
        self._divides = layer.get("weight_scale_2") is None
        if not is_mx:
            part = "weight_global_scale" if self._divides else "weight_scale_2"
            self._global_scale = layer.require(part, SCALE_TYPES)
            if set(self._global_scale.shape) - {1}:
                raise layer.misshapen(part)

    def codes(self, rows: range) -> Array:
        packed = self.layer.load(self._weight.rows(rows)).reshape(len(rows), self.shape[1] // 2)
        return unpack(packed, self.bits, self.shape[1])

    def scales(self, rows: range) -> Array:
        import numpy as np

        scales = self.layer.load(self._scales.rows(rows))
        if self.scale_type == "e8m0":  # Whose bias of 128, in a `BlockFormat`, halves them.
            return scales.view("u1")
        scales, whole = scales.astype("f4"), self.layer.load(self._global_scale).astype("f4").item()
        with np.errstate(all="ignore"):  # The caller refuses scales that are not finite.
            return np.asarray((scales / whole if self._divides else scales * whole) / 2)
