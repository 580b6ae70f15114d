"""Tells from a layer's tensors whether it is quantized, and in which scheme."""

from skipstone.checkpoint.schemes.config import Scheme, unsupported
from skipstone.checkpoint.schemes.floats import FP8_TYPES, Fp4Matrix, Fp8Matrix
from skipstone.checkpoint.schemes.integers import AwqMatrix, CompressedMatrix, GptqMatrix
from skipstone.checkpoint.schemes.matrix import CodedMatrix, Layer

# Tensors that stand in the place of a layer's `weight`.
CODE_PARTS = ("qweight", "weight_packed", "weight_blocks")


def open_matrix(layer: Layer, scheme: Scheme, inputs: int | None = None) -> CodedMatrix | None:
    """None if the layer has no codes and scales. `inputs` is what the model's config implies."""
    weight, packed = layer.get("weight"), layer.get("weight_packed")
    scaled = layer.get("weight_scale") or layer.get("weight_scale_inv")
    dtype = packed.dtype if packed else weight and scaled and weight.dtype
    if dtype and layer.get("pre_quant_scale"):
        raise unsupported("scales that ModelOpt applies to a layer's inputs (pre_quant_scale)")
    if dtype in FP8_TYPES:
        return Fp8Matrix(layer, scheme)
    if dtype == "U8" or layer.get("weight_blocks"):
        return Fp4Matrix(layer)
    if (packed or dtype == "I8") and scheme.method == "compressed-tensors":
        return CompressedMatrix(layer, scheme, inputs)
    if layer.get("qweight") and scheme.method in ("gptq", "awq"):
        return (GptqMatrix if scheme.method == "gptq" else AwqMatrix)(layer, scheme)
    if packed or layer.get("qweight"):
        raise layer.error(
            "config.json does not say how it is quantized",
            "Copy the quantizer's settings, with their quant_method, into its quantization_config",
        )
    return None
