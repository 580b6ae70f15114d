"""Quantizes a checkpoint as publishers do. Each writer returns the weights that it stands for.

compressed-tensors and transformers encode and decode their own formats. GPTQ and AWQ are packed
here from their definitions, and tests/peers compares with their makers' packages.
"""

import json
from types import SimpleNamespace

import numpy as np
import torch
from safetensors.torch import load_file, save_file


def quantize_folder(folder, settings, quantize, chosen=lambda layer: layer.endswith("_proj")):
    """`quantize(layer, weight)` gives a layer's new tensors and their float32 meaning."""
    tensors, meant = {}, {}
    for name, weight in load_file(folder / "model.safetensors").items():
        layer = name.removesuffix(".weight")
        if name.endswith(".weight") and chosen(layer):
            parts, meant[name] = quantize(layer, weight)
            tensors |= {f"{layer}.{part}": value.contiguous() for part, value in parts.items()}
        else:
            tensors[name] = weight
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return {name: weight.float().numpy() for name, weight in meant.items()}


def compressed(folder, *groups, layout="pack-quantized", g_idx=False, **settings):
    """Each of `groups` has QuantizationArgs' fields. Attention takes the first of them."""
    from compressed_tensors import quantization as ct
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    groups = [{"format": layout, **group} for group in groups]
    layouts = [group.pop("format") for group in groups]
    schemes = [
        ct.QuantizationScheme(targets=["Linear"], weights=ct.QuantizationArgs(**group), format=own)
        for group, own in zip(groups, layouts, strict=True)
    ]

    def quantize(layer, weight):
        index = 0 if "attn" in layer else -1
        scheme, args = schemes[index], schemes[index].weights
        if g_idx:
            order = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(0))
            weight = weight[:, order.argsort()]
        state = {"weight": weight}
        if args.strategy == "tensor_group":
            state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
        low, high = _ranges(weight, args)
        state["weight_scale"], state["weight_zero_point"] = calculate_qparams(
            low, high, args, state.get("weight_global_scale")
        )
        compressor = BaseCompressor.get_value_from_registry(layouts[index])
        parts = compressor.compress(state, scheme)
        # With wider scales, the library's result is not rounded to 16 bits.
        wide = {k: v.float() if v.dtype == torch.bfloat16 else v for k, v in parts.items()}
        meant = compressor.decompress(wide, scheme)["weight"]
        if g_idx:  # As releases that had actorder="group" stored it.
            parts["weight_g_idx"] = (order // args.group_size).int()
            codes = ct.quantize(weight, state["weight_scale"], state["weight_zero_point"], args)
            parts["weight"], meant = codes.to(torch.int8)[:, order], meant[:, order]
        return parts, meant

    config = ct.QuantizationConfig(
        config_groups={f"group_{index}": scheme for index, scheme in enumerate(schemes)},
        format=layout,
        ignore=["lm_head", "re:.*o_proj"],
        quantization_status="compressed",
    )
    return quantize_folder(
        folder,
        config.model_dump(mode="json") | settings,
        quantize,
        lambda layer: layer.endswith("_proj") and not layer.endswith("o_proj"),
    )


def _ranges(weight, args):
    """The least and the greatest of the weights that share each scale."""
    rows, columns = weight.shape
    if args.strategy == "tensor":
        return weight.min().reshape(1), weight.max().reshape(1)
    height, width = args.block_structure or (1, args.group_size or columns)
    padded = torch.nn.functional.pad(weight, (0, -columns % width, 0, -rows % height))
    tiles = padded.reshape(-1, height, padded.shape[1] // width, width)
    return tiles.amin((1, 3)), tiles.amax((1, 3))


def fp8_converters(block=None, scale_fmt="float"):
    """transformers' functions from a weight to its FP8 tensors, and back."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = SimpleNamespace(weight_block_size=block, scale_fmt=scale_fmt)
    owner = SimpleNamespace(quantization_config=config)
    return Fp8Quantize(owner)._quantize_one, Fp8Dequantize(owner)._dequantize_one


def fp8(folder, block=None, scale_fmt="float", stored_as=None, settings=None):
    """`stored_as(scales)` gives the scales under another writer's name and shape."""

    def quantize(_, weight):
        encode, decode = fp8_converters(
            (1, weight.shape[1]) if block == "row" else block, scale_fmt
        )
        codes, scales = encode("layer.weight", weight).values()
        parts = stored_as(scales) if stored_as else {"weight_scale_inv": scales}
        return {"weight": codes, **parts}, decode(codes, scales, torch.float32)

    usual = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}
    return quantize_folder(folder, usual if settings is None else settings, quantize)


def gptq(folder, bits=4, group_size=32, sym=False, desc_act=False, v2=False, mlp=None):
    """`mlp` overrides settings for the MLP's layers, as GPTQModel's `dynamic` does."""
    settings = {"bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}

    def quantize(layer, weight):
        own = settings | (mlp if mlp and "mlp" in layer else {})
        codes, scales, zeros, groups, meant = _round(weight, **own)
        qzeros = _pack(zeros.T, own["bits"])
        if not v2 and own["bits"] == 3:
            qzeros = _pack((zeros.T - 1) % 8, 3)
        elif not v2:
            qzeros -= _pack(np.ones_like(zeros.T), own["bits"])
        parts = {"qweight": _pack(codes, own["bits"]).T, "qzeros": qzeros, "scales": scales.T}
        return _tensors(parts | {"g_idx": groups}), meant

    layout = {"quant_method": "gptq", "checkpoint_format": "gptq_v2" if v2 else "gptq"}
    dynamic = {"dynamic": {r"+:.*\.mlp\..*": mlp, "-:lm_head": {}}} if mlp else {}
    return quantize_folder(folder, settings | layout | dynamic, quantize)


def awq(folder, group_size=32):
    def pack(values):
        interleaved = values.T.reshape(values.shape[1], -1, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]]
        return _pack(interleaved.reshape(values.shape[::-1]), 4)

    def quantize(_, weight):
        codes, scales, zeros, _, meant = _round(weight, 4, group_size, False, False)
        return _tensors({"qweight": pack(codes), "qzeros": pack(zeros), "scales": scales.T}), meant

    settings = {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "gemm"}
    return quantize_folder(folder, settings | {"zero_point": True}, quantize)


def _round(weight, bits, group_size, sym, desc_act):
    weight, top = weight.float().numpy(), 2**bits - 1
    inputs = weight.shape[1]
    groups = np.arange(inputs, dtype=np.int32) // (group_size if group_size > 0 else inputs)
    if desc_act:
        groups = np.random.default_rng(0).permutation(groups)
    largest = np.stack([abs(weight[:, groups == g]).max(1) for g in range(groups.max() + 1)], 1)
    scales = (2 * largest / top).astype(np.float16)
    zeros = np.full(scales.shape, 2 ** (bits - 1))
    if not sym:  # Mostly near the middle, and a few at both ends.
        zeros += np.random.default_rng(0).integers(-1, 2, scales.shape)
        zeros[1], zeros[10] = 0, top
    step, zero = scales.astype(np.float32)[:, groups], zeros[:, groups]
    codes = np.clip(np.round(weight / step) + zero, 0, top).astype(np.int64)
    return codes, scales, zeros, groups, torch.from_numpy((codes - zero).astype(np.float32) * step)


def _pack(values, bits):
    """Each row as a stream of bits, the lowest first, in 32-bit words."""
    stream = (values[..., None] >> np.arange(bits) & 1).reshape(len(values), -1)
    return np.ascontiguousarray(np.packbits(stream, axis=1, bitorder="little")).view(np.int32)


def _tensors(arrays):
    return {name: torch.from_numpy(array) for name, array in arrays.items()}
