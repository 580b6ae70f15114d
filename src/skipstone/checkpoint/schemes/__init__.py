"""Weights that other tools quantized: FP8, AWQ, GPTQ, compressed-tensors, NVFP4 and MXFP4."""
