"""The native back end: models packed for, and run by, the C++ core."""

from collections.abc import Iterator
from typing import Any

from numpy.typing import NDArray

from skipstone.backends.native.backend import NativeBackend
from skipstone.backends.native.calibrate import LENGTH, calibrate
from skipstone.backends.native.memory import size_kv_cache
from skipstone.backends.native.runtime import open_runtime
from skipstone.machine import available_memory_bytes
from skipstone.models.architectures import describe
from skipstone.models.checkpoint import Checkpoint
from skipstone.models.plan import make_plan
from skipstone.quantize.cache import PackedFile
from skipstone.quantize.layout import Layout
from skipstone.quantize.pack import pack
from skipstone.types import Progress, Quantization

__all__ = ["NativeBackend", "load_backend"]


def load_backend(
    checkpoint: Checkpoint,
    *,
    quantization: Quantization = "q8",
    threads: int | None = None,
    max_model_len: int | None = None,
    kv_cache_bytes: int | None = None,
    kv_cache_tokens: int | None = None,
    prefix_cache: bool = True,
    progress: Progress | None = None,
) -> NativeBackend:
    """Everything that can be refused is checked before any weight is packed."""
    plan = make_plan(describe(checkpoint.config, max_model_len))
    for tensor in plan.tensors():
        checkpoint.require(tensor.name, tensor.shape)
    layout = Layout(checkpoint, plan, quantization)
    size = size_kv_cache(
        plan,
        layout.nbytes,
        available_memory_bytes(),
        max_model_len=max_model_len,
        kv_cache_bytes=kv_cache_bytes,
        kv_cache_tokens=kv_cache_tokens,
    )
    runtime = open_runtime(threads)
    report = progress or (lambda _stage, _done, _total: None)

    def packed() -> Iterator[tuple[str, NDArray[Any]]]:
        powers = {}
        if quantization == "q8":
            # On a plan of its own, so that the packed bytes never depend on `max_model_len`.
            short = make_plan(describe(checkpoint.config, LENGTH))
            powers = calibrate(runtime, Layout(checkpoint, short, quantization), report)
        return pack(runtime, layout, powers, report, "Packing")

    arrays = PackedFile(layout).load(packed)
    return NativeBackend(runtime, layout, arrays, size, prefix_cache=prefix_cache)
