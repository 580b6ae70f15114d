"""The device that torch trains on."""

import torch

from skipstone.errors import ConfigError
from skipstone.machine import keep_freed_memory as keep_freed_memory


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
