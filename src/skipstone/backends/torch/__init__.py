"""The PyTorch back end: any causal model of transformers, behind the same engine.

Importing this module does not import torch, so models can be listed and sized without it.
"""

from collections.abc import Mapping
from typing import Any

from skipstone.backends.memory import MemoryEstimate
from skipstone.backends.protocol import Backend
from skipstone.checkpoint.gguf.config import is_gguf
from skipstone.checkpoint.merged import MergedSource
from skipstone.checkpoint.peft.config import MERGE_WITH_PEFT
from skipstone.checkpoint.reader import Checkpoint
from skipstone.checkpoint.schemes.config import declared_quantization
from skipstone.errors import ConfigError, ModelError
from skipstone.load_options import LoadOptions
from skipstone.types import Progress


def seems_runnable(config: Mapping[str, Any], options: LoadOptions) -> bool:
    if declared_quantization(config) is not None:
        return False
    causal = any(kind in str(config.get("architectures")) for kind in ("CausalLM", "LMHeadModel"))
    return causal and (options.trust_remote_code or "auto_map" not in config)


def check_config(config: Mapping[str, Any], options: LoadOptions) -> None:
    if is_gguf(config):
        raise ModelError(
            "This model is a GGUF file, and only the native back end runs GGUF. Leave out "
            "`backend` and `device`, or name the model's safetensors checkpoint."
        )
    if declared_quantization(config) is not None:  # transformers would download kernels for it.
        raise ModelError(
            "This model is quantized, and only the native back end runs quantized weights. Use "
            "its original checkpoint on PyTorch."
        )
    from skipstone.backends.torch.loading import check_architecture

    check_architecture(config, options.trust_remote_code)


def estimate_memory(checkpoint: Checkpoint, options: LoadOptions) -> MemoryEstimate:
    stored = checkpoint.file_bytes  # On a CPU, 16-bit weights may be widened to twice this.
    return MemoryEstimate(2 * stored, options.kv_cache_bytes or stored, exact=False)


def load(
    checkpoint: Checkpoint, options: LoadOptions, drafter: Checkpoint | None, progress: Progress
) -> Backend:
    if isinstance(checkpoint.tensors, MergedSource):
        raise ConfigError(
            f"{checkpoint.name} has a LoRA adapter, which only the native back end applies, and "
            f"this model would run on PyTorch. {MERGE_WITH_PEFT}"
        )
    if checkpoint.tensors.quantization:
        raise ConfigError(
            f"{checkpoint.folder} is quantized, and only the native back end runs such a folder. "
            "Leave out `backend` and `device`, or name the model that it was made from."
        )
    check_config(checkpoint.config, options)
    from skipstone.backends.torch.backend import TorchBackend

    return TorchBackend(checkpoint, options, progress)
