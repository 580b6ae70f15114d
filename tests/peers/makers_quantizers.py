"""Quantizes a model with the packages that define AWQ, GPTQ and ModelOpt's NVFP4.

Usage: PACKAGES MODEL OUTPUT CASE... Each case becomes a folder in OUTPUT, and a file beside it that
holds the weights as the same package decodes them.
"""

import shutil
import sys
from functools import partial
from pathlib import Path
from types import ModuleType

import torch
from safetensors.numpy import save_file

from tests.checkpoint.quantizers import quantize_folder

# Importing these whole would need their dependencies and a GPU. Only modules in them are used.
_UNOPENED = [
    *("auto_gptq", "auto_gptq.nn_modules", "auto_gptq.nn_modules.qlinear"),
    *("awq", "awq.modules.linear", "gptqmodel", "gptqmodel.models"),
    *("modelopt.torch", "modelopt.torch.opt", "modelopt.torch.quantization"),
    *("modelopt.torch.quantization.backends", "modelopt.torch.quantization.qtensor"),
]


def _rounded(weight, bits, group_size, sym, desc_act):
    """A layer with AutoGPTQ's rounding of the weight, and its scales, zero points and g_idx."""
    from auto_gptq.quantization.quantizer import Quantizer, quantize

    inputs = weight.shape[1]
    groups = torch.arange(inputs, dtype=torch.int32) // (group_size if group_size > 0 else inputs)
    if desc_act:
        groups = groups[torch.randperm(inputs, generator=torch.Generator().manual_seed(0))]
    rounder, scales, zeros = Quantizer(), [], []
    rounder.configure(bits, perchannel=True, sym=sym)
    for group in range(groups.max() + 1):
        rounder.find_params(weight[:, groups == group].float(), weight=True)
        scales.append(rounder.scale.half().float())
        zeros.append(rounder.zero)
    scales, zeros = torch.cat(scales, 1), torch.cat(zeros, 1)
    linear = torch.nn.Linear(inputs, len(weight), bias=False)
    linear.weight.data = quantize(weight.float(), scales[:, groups], zeros[:, groups], rounder.maxq)
    return linear, scales, zeros, groups


def auto_gptq(folder, bits=4, group_size=32, sym=False, desc_act=False):
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear

    def quantize(_, weight):
        linear, scales, zeros, groups = _rounded(weight, bits, group_size, sym, desc_act)
        layer = QuantLinear(bits, group_size, linear.in_features, linear.out_features, bias=False)
        layer.pack(linear, scales, zeros.clamp(min=1), groups)  # It cannot store a zero point of 0.
        parts = layer.state_dict() | {"scales": layer.scales.half()}
        return parts, layer(torch.eye(linear.in_features)).T

    settings = {"bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    return quantize_folder(folder, settings | {"quant_method": "gptq"}, quantize)


def gptqmodel(folder, bits=4, group_size=32, sym=False, desc_act=False, layout="gptq", lift=False):
    """`lift` makes some rows positive, so that their zero points are 0."""
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization.config import FORMAT, QuantizeConfig
    from gptqmodel.utils.model import (
        convert_gptq_v1_to_v2_format_module,
        convert_gptq_v2_to_v1_format_module,
    )

    options = {"bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    config = QuantizeConfig(**options, format=FORMAT(layout), offload_to_disk=False)

    def quantize(_, weight):
        if lift:
            weight[::3] = weight[::3].abs()
        linear, *rounding = _rounded(weight, **options)
        layer = TorchLinear(**options, in_features=weight.shape[1], out_features=len(weight))
        layer.pack_original(linear, *rounding)
        if layout == "gptq":
            convert_gptq_v2_to_v1_format_module(layer, config)
        parts = {name: part.clone() for name, part in layer.state_dict().items()}
        if layout == "gptq":
            convert_gptq_v1_to_v2_format_module(layer, bits, torch.int32)
        layer.scales = layer.scales.float()
        return parts, layer.dequantize_weight().T

    return quantize_folder(folder, config.to_dict(), quantize)


def autoawq(folder, group_size=32):
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm
    from transformers import AwqConfig

    def quantize(_, weight):
        linear, scales, zeros, _ = _rounded(weight, 4, group_size, False, False)
        layer = WQLinear_GEMM.from_linear(linear, 4, group_size, scales=scales.T, zeros=zeros.T)
        stored = (layer.qweight, layer.qzeros, layer.scales.float())
        return layer.state_dict(), dequantize_gemm(*stored, 4, group_size).T

    return quantize_folder(folder, AwqConfig(group_size=group_size).to_dict(), quantize)


def modelopt_nvfp4(folder):
    from modelopt.torch.quantization.qtensor.nvfp4_tensor import NVFP4QTensor

    def quantize(_, weight):
        codes, scales, whole = NVFP4QTensor.quantize(weight.float(), 16)
        parts = {"weight": codes._quantized_data, "weight_scale": scales, "weight_scale_2": whole}
        decoded = codes.dequantize(scale=scales, double_scale=whole, block_sizes={-1: 16})
        return parts, decoded

    return quantize_folder(folder, {"quant_method": "modelopt", "quant_algo": "NVFP4"}, quantize)


CASES = {
    "autoawq": autoawq,
    "autoawq-64": partial(autoawq, group_size=64),
    **{f"auto-gptq-{bits}": partial(auto_gptq, bits=bits) for bits in (2, 3, 4, 8)},
    "auto-gptq-rows": partial(auto_gptq, group_size=-1, desc_act=True),
    "auto-gptq-sym-128": partial(auto_gptq, group_size=128, sym=True),
    "auto-gptq-desc-act": partial(auto_gptq, group_size=128, sym=True, desc_act=True),
    **{
        f"gptqmodel-{bits}-{layout}": partial(gptqmodel, bits=bits, layout=layout, lift=True)
        for bits in (2, 3, 4, 8)
        for layout in ("gptq", "gptq_v2")
    },
    "gptqmodel-sym": partial(gptqmodel, sym=True),
    "gptqmodel-desc-act": partial(gptqmodel, desc_act=True),
    "modelopt-nvfp4": modelopt_nvfp4,
}


def main(packages, model, output, *cases):
    sys.path.append(packages)
    for name in _UNOPENED:
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = [str(Path(packages, *name.split(".")))]
    sys.modules["gptqmodel"].DEBUG_ON = False
    torch.set_grad_enabled(False)
    for case in cases:
        decoded = CASES[case](shutil.copytree(model, Path(output, case)))
        save_file({n: w.copy() for n, w in decoded.items()}, Path(output, f"{case}.safetensors"))


if __name__ == "__main__":
    main(*sys.argv[1:])
