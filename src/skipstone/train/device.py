"""Where torch trains, and in which type."""

import ctypes
import sys

import torch

from skipstone.errors import ConfigError

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # From glibc's malloc.h.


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


def keep_freed_memory() -> None:
    """glibc gives each step's large tensors back, and the next step then faults every page in."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**30)


def working_dtype(device: torch.device) -> torch.dtype:
    """bf16 is four times as fast as float32 in hardware, and many times slower when emulated."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32
