"""The native back end: models packed for, and run by, the C++ core."""

from collections.abc import Callable, Mapping
from functools import partial

from skipstone.backends.native.backend import NativeBackend
from skipstone.backends.native.calibrate import LENGTH, calibrate, calibrate_head
from skipstone.backends.native.drafter import NativeDrafter, NativeHead, borrowed, page_bytes
from skipstone.backends.native.memory import size_kv_cache
from skipstone.backends.native.runtime import open_runtime
from skipstone.machine import available_memory_bytes
from skipstone.models.architectures import describe
from skipstone.models.checkpoint import Checkpoint
from skipstone.models.drafter import plan_drafter
from skipstone.models.plan import make_plan
from skipstone.quantize.cache import PackedFile
from skipstone.quantize.layout import Arrays, Layout
from skipstone.quantize.pack import pack
from skipstone.quantize.smooth import Doubles
from skipstone.types import KVCacheDtype, Progress, Quantization

__all__ = ["NativeBackend", "load_backend"]


def load_backend(
    checkpoint: Checkpoint,
    *,
    quantization: Quantization = "q8",
    threads: int | None = None,
    max_model_len: int | None = None,
    kv_cache_bytes: int | None = None,
    kv_cache_tokens: int | None = None,
    kv_cache_dtype: KVCacheDtype = "auto",
    prefix_cache: bool = True,
    drafter: Checkpoint | None = None,
    progress: Progress | None = None,
) -> NativeBackend:
    """Everything that can be refused is checked before any weight is packed."""
    plan = make_plan(describe(checkpoint.config, max_model_len), kv_cache_dtype)
    checkpoint.require_all(plan.tensors())
    layout = Layout(checkpoint, plan, quantization)
    draft = drafter and plan_drafter(drafter, checkpoint, plan)
    draft_layout = draft and Layout(draft.checkpoint, draft.plan, quantization, checkpoint)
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

    def load(packed: Layout, measure: Callable[[], Mapping[str, Doubles]] | None = None) -> Arrays:
        def powers() -> Mapping[str, Doubles]:
            if quantization != "q8":
                return {}
            if measure:
                return measure()
            # On a plan of its own, so that the packed bytes never depend on `max_model_len`.
            short = make_plan(describe(packed.checkpoint.config, LENGTH))
            return calibrate(runtime, Layout(packed.checkpoint, short, quantization), report)

        return PackedFile(packed).load(lambda: pack(runtime, packed, powers(), report, "Packing"))

    arrays = load(layout)
    build: Callable[..., NativeDrafter] | None = None
    if draft and draft_layout and draft.taps:
        measure = partial(calibrate_head, runtime, layout, arrays, draft, draft_layout, report)
        own = {**load(draft_layout, measure), **borrowed(draft, arrays)}
        build = partial(NativeHead, runtime, draft, draft_layout, own, powers={})
    elif draft and draft_layout:
        build = partial(NativeDrafter, runtime, draft, draft_layout, load(draft_layout), powers={})
    return NativeBackend(runtime, layout, arrays, size, prefix_cache=prefix_cache, drafter=build)
