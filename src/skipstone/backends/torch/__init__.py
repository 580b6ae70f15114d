"""The PyTorch back end: any causal model of transformers, behind the same engine."""

import logging

import torch

from skipstone._core import PAGE_TOKENS
from skipstone.backends.cpu.memory import fit_kv_cache
from skipstone.backends.cpu.runtime import open_runtime
from skipstone.backends.torch.backend import TorchBackend
from skipstone.backends.torch.linear import move_products, packed_bytes
from skipstone.backends.torch.loading import (
    context_of,
    explained,
    free_bytes,
    load_network,
    open_device,
)
from skipstone.backends.torch.model import Decoder
from skipstone.backends.torch.selection import find_path
from skipstone.checkpoint.reader import Checkpoint
from skipstone.load_options import LoadOptions
from skipstone.types import Progress

__all__ = ["TorchBackend", "load_backend"]

_log = logging.getLogger("skipstone")


def load_backend(
    checkpoint: Checkpoint, options: LoadOptions, progress: Progress | None = None
) -> TorchBackend:
    report = progress or (lambda _stage, _done, _total: None)
    device, runtime = open_device(options.device), open_runtime(options.threads)
    available = free_bytes(device)
    report("Loading", 0, 3)
    network = load_network(checkpoint, device, options.trust_remote_code)
    report("Loading", 1, 3)
    with explained(f"PyTorch cannot run {checkpoint.folder}"):
        if device.type == "cpu" and runtime.isa == "portable":  # torch's kernels are faster.
            network.float()
        elif device.type == "cpu":
            move_products(network, runtime)
        report("Loading", 2, 3)
        with torch.inference_mode():
            decoder = Decoder(network, device)
            path, why_slow = find_path(decoder)
            weight_bytes = packed_bytes(network) + sum(p.nbytes for p in network.parameters())
            size = fit_kv_cache(
                context_of(decoder.config, options.max_model_len),
                PAGE_TOKENS * path.bytes_per_token,
                weight_bytes,
                available,
                max_model_len=options.max_model_len,
                kv_cache_bytes=options.kv_cache_bytes,
                kv_cache_tokens=options.kv_cache_tokens,
            )
            path.resize(size.pages, options.prefix_cache)
    report("Loading", 3, 3)
    if why_slow:
        _log.warning(
            "This model runs one sequence at a time, with no prefix cache or speculation: %s.",
            why_slow,
        )
    return TorchBackend(runtime, decoder, path, size.max_model_len, weight_bytes)
