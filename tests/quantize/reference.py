"""The quantized folder's arithmetic, in NumPy, from docs/formats.md alone."""

import json
import shutil

import ml_dtypes  # noqa: F401 (teaches NumPy the type)
import numpy as np
from safetensors.numpy import load_file, save_file

Q4_LEVELS = np.array([-64, -48, -38, -29, -22, -15, -9, -3, 3, 9, 15, 22, 29, 38, 48, 64])


def rotation(depth):
    width = depth & -depth
    hadamard = np.ones((1, 1))
    while len(hadamard) < width:
        hadamard = np.block([[hadamard, hadamard], [hadamard, -hadamard]])
    blocks = np.arange(depth // width)
    angles = 2 * np.pi * np.outer(blocks, blocks) / len(blocks)
    return np.kron(np.sin(angles) + np.cos(angles), hadamard) / depth**0.5


def codes_of(rows, kind):
    bits = int(kind[1])
    stream = np.unpackbits(rows, axis=1, bitorder="little").reshape(len(rows), -1, bits)
    numbers = stream @ (1 << np.arange(bits))
    return Q4_LEVELS[numbers] if kind == "q4" else numbers - 2 ** (bits - 1)


def weights_of(rows, kind, scales, gain):
    codes = codes_of(rows, kind)
    return ((codes * scales[:, None]) @ rotation(codes.shape[1]))[:, : len(gain)] * gain


def restore(folder, output):
    """Write an ordinary checkpoint of the weights that a quantized folder stands for."""
    stored, weights = load_file(folder / "quantized.safetensors"), {}
    for key, values in stored.items():
        name, _, part = key.partition("/")
        if part in ("q4", "q6", "q8"):
            values = weights_of(values, part, stored[f"{name}/scales"], stored[f"{name}/gain"])
        if part not in ("scales", "gain"):
            weights[name] = np.ascontiguousarray(values, np.float32)
    shutil.copytree(folder, output, ignore=shutil.ignore_patterns("quantized.*"))
    save_file(weights, output / "model.safetensors", {"format": "pt"})
    return output


def manifest(folder):
    return json.loads((folder / "quantized.json").read_text())
