"""The native back end: models packed for, and run by, the C++ core."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, TypeAlias

from numpy.typing import NDArray

import skipstone._core as _core
from skipstone.backends.cpu.backend import CpuBackend
from skipstone.backends.cpu.calibrate import LENGTH, calibrate, calibrate_head, calibrated
from skipstone.backends.cpu.drafter import (
    NativeDrafter,
    NativeHead,
    ShippedHead,
    borrowed,
    page_bytes,
)
from skipstone.backends.cpu.memory import size_kv_cache
from skipstone.backends.cpu.program import build_linear
from skipstone.backends.cpu.runtime import open_runtime
from skipstone.checkpoint.reader import Checkpoint
from skipstone.graph.plan import make_plan
from skipstone.machine import available_memory_bytes
from skipstone.models.architectures import describe
from skipstone.models.drafter import plan_drafter
from skipstone.quantize.cache import PackedFile
from skipstone.quantize.calibration_data import LONGEST, choose_samples
from skipstone.quantize.layout import Arrays, Layout, choose_format
from skipstone.quantize.pack import pack
from skipstone.quantize.smooth import Doubles
from skipstone.types import KVCacheDtype, Progress, Quantization

__all__ = ["CpuBackend", "load_backend"]

Measure: TypeAlias = Callable[[], Mapping[str, Doubles]]


def load_backend(
    checkpoint: Checkpoint,
    *,
    quantization: Quantization | None = None,
    threads: int | None = None,
    max_model_len: int | None = None,
    kv_cache_bytes: int | None = None,
    kv_cache_tokens: int | None = None,
    kv_cache_dtype: KVCacheDtype = "auto",
    prefix_cache: bool = True,
    drafter: Checkpoint | None = None,
    progress: Progress | None = None,
) -> CpuBackend:
    """Everything that can be refused is checked before any weight is packed."""
    plan = make_plan(describe(checkpoint.config, max_model_len), kv_cache_dtype)
    checkpoint.require_all(plan.tensors())
    layout = Layout(checkpoint, plan, choose_format(checkpoint, quantization))
    # A drafter is small, and each wrong guess costs more than its bytes do.
    draft_format: Quantization = "none" if layout.quantization == "none" else "q8"
    draft = drafter and plan_drafter(drafter, checkpoint, plan)
    draft_layout = draft and Layout(draft.checkpoint, draft.plan, draft_format, layout)
    size = size_kv_cache(
        plan,
        layout.nbytes + (draft_layout.nbytes if draft_layout else 0),
        available_memory_bytes(),
        max_model_len=max_model_len,
        kv_cache_bytes=kv_cache_bytes,
        kv_cache_tokens=kv_cache_tokens,
        drafter_page_bytes=page_bytes(draft) if draft else 0,
    )
    runtime = open_runtime(threads)
    report = progress or (lambda _stage, _done, _total: None)

    def load(packed: Layout, measure: Measure | None = None) -> Arrays:
        return PackedFile(packed).load(partial(_pack, runtime, packed, measure, report))

    arrays = load(layout)
    build: Callable[..., NativeDrafter] | None = None
    if draft and draft_layout and draft.plan.head.borrowed:
        # Only rotated: it merely guesses, and measuring it would double the first start's wait.
        own = {**load(draft_layout, dict), **borrowed(draft_layout, arrays)}
        head = build_linear(layout, arrays, plan.head)
        build = partial(ShippedHead, runtime, draft, draft_layout, own, observers={}, head=head)
    elif draft and draft_layout and draft.taps:
        measure = partial(calibrate_head, runtime, layout, arrays, draft, draft_layout, report)
        own = {**load(draft_layout, measure), **borrowed(draft_layout, arrays)}
        build = partial(NativeHead, runtime, draft, draft_layout, own, observers={})
    elif draft and draft_layout:
        build = partial(
            NativeDrafter, runtime, draft, draft_layout, load(draft_layout), observers={}
        )
    return CpuBackend(runtime, layout, arrays, size, prefix_cache=prefix_cache, drafter=build)


def _pack(
    runtime: _core.Runtime, layout: Layout, measure: Measure | None, progress: Progress
) -> Iterator[tuple[str, NDArray[Any]]]:
    checkpoint, quantization = layout.checkpoint, layout.quantization

    def short(length: int) -> Layout:
        """On a plan of its own, so that the packed bytes never depend on `max_model_len`."""
        return Layout(checkpoint, make_plan(describe(checkpoint.config, length)), quantization)

    if layout.from_folder or quantization == "none":
        yield from pack(runtime, layout, {}, progress, "Packing")
    elif quantization == "q8":
        powers = measure() if measure else calibrate(runtime, short(LENGTH), progress)
        yield from pack(runtime, layout, powers, progress, "Packing")
    else:
        subject = short(LONGEST)
        samples = choose_samples(checkpoint, subject.plan)
        with calibrated(runtime, subject, samples, progress) as rounding:
            yield from pack(runtime, subject, {}, progress, "Packing", rounding)
