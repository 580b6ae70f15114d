"""Where torch trains, and in which type."""

import torch

from skipstone.errors import ConfigError


def choose_device(name: str | None) -> torch.device:
    if name is None:
        gpu = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
        return gpu or torch.device("cpu")
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0][:120]
        raise ConfigError(f"torch cannot use {name!r} ({reason}). Try --device cpu.") from None
    return device


def working_dtype(device: torch.device) -> torch.dtype:
    """bf16 is four times as fast as float32 in hardware, and many times slower when emulated."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32
