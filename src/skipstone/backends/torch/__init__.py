"""The PyTorch back end: any causal model of transformers, behind the same engine.

Importing this module does not import torch, so models can be listed and sized without it.
"""

from collections.abc import Mapping
from typing import Any

from skipstone.backends.memory import MemoryEstimate
from skipstone.backends.protocol import Backend
from skipstone.checkpoint.reader import Checkpoint
from skipstone.errors import ConfigError
from skipstone.load_options import LoadOptions
from skipstone.types import Progress


def seems_runnable(config: Mapping[str, Any], options: LoadOptions) -> bool:
    causal = any(kind in str(config.get("architectures")) for kind in ("CausalLM", "LMHeadModel"))
    return causal and (options.trust_remote_code or "auto_map" not in config)


def check_config(config: Mapping[str, Any], options: LoadOptions) -> None:
    from skipstone.backends.torch.loading import check_architecture

    check_architecture(config, options.trust_remote_code)


def estimate_memory(checkpoint: Checkpoint, options: LoadOptions) -> MemoryEstimate:
    stored = checkpoint.file_bytes  # On a CPU, 16-bit weights may be widened to twice this.
    return MemoryEstimate(2 * stored, options.kv_cache_bytes or stored, exact=False)


def load(
    checkpoint: Checkpoint, options: LoadOptions, drafter: Checkpoint | None, progress: Progress
) -> Backend:
    if checkpoint.tensors.quantization:
        raise ConfigError(
            f"{checkpoint.folder} is quantized, and only the native back end runs such a folder. "
            "Leave out `backend` and `device`, or name the model that it was made from."
        )
    from skipstone.backends.torch.backend import TorchBackend

    return TorchBackend(checkpoint, options, progress)
