"""Divides the memory among the models of one server."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from skipstone.backends.forecast import make_forecast
from skipstone.backends.memory import DEFAULT_KV_BYTES
from skipstone.checkpoint.reader import Checkpoint
from skipstone.errors import OutOfMemoryError
from skipstone.load_options import LoadOptions, ModelTask
from skipstone.pooling.worker import LoadedPooler
from skipstone.progress import size_text
from skipstone.protocols.pooling.tasks import ServedModel


class MemoryNeed(NamedTuple):
    name: str
    min_bytes: int  # Its weights and working memory, and any KV cache that its options demand.
    # For a KV cache whose size is left open, the size of one sequence of the full length.
    sequence_bytes: int = 0
    demanded: bool = False  # Whether `max_model_len` demands that sequence.
    generates: bool = True  # If not, a KV cache for more than one sequence is of no use.


def memory_need(name: str, folder: Path, task: ModelTask, options: LoadOptions) -> MemoryNeed:
    generates = task == "generate"
    forecast = make_forecast(Checkpoint(folder, pooling=not generates), options)
    least, full = forecast.min_bytes, forecast.full_bytes or forecast.min_bytes
    if options.kv_cache_bytes or options.kv_cache_tokens:
        return MemoryNeed(name, full)
    demanded = options.max_model_len is not None
    return MemoryNeed(name, full if demanded else least, full - least, demanded, generates)


def divide_memory(needs: Sequence[MemoryNeed], available_bytes: int) -> list[int | None]:
    """Each model's `kv_cache_bytes`, or None where its own default fits.

    A model alone takes half of the spare memory, or up to four fifths for one long sequence. Here
    the models that have a KV cache do the same with equal parts of it.
    """
    spare_bytes = available_bytes - sum(need.min_bytes for need in needs)
    if spare_bytes <= 0:
        sizes = ", ".join(f"{need.name} {size_text(need.min_bytes)}" for need in needs)
        raise OutOfMemoryError(
            f"The models need at least {size_text(available_bytes - spare_bytes)} together "
            f"({sizes}), but only {size_text(available_bytes)} of memory is available. Leave one "
            "out, or choose smaller models or KV caches."
        )
    part = spare_bytes // max(1, sum(need.sequence_bytes > 0 for need in needs))

    def size(need: MemoryNeed) -> int | None:
        own = part + need.sequence_bytes * need.demanded
        longest = need.sequence_bytes if need.demanded else min(need.sequence_bytes, own * 4 // 5)
        usual = DEFAULT_KV_BYTES if need.generates else 0
        if not need.sequence_bytes or (longest == need.sequence_bytes and usual <= own // 2):
            return None
        return max(1, longest, min(usual, own // 2))

    return [*map(size, needs)]


def divide_gpu_memory(needs: Sequence[MemoryNeed], share: float) -> list[int | None]:
    """Each KV cache is given a size, since the default on a GPU is all that is left."""
    from skipstone.backends.cuda.card import find_card

    # A quarter stays free for their passes, which take their memory only when they run.
    sizes = divide_memory(needs, int(0.75 * share * find_card().memory_bytes))
    return [
        size
        or (need.sequence_bytes and max(need.sequence_bytes, DEFAULT_KV_BYTES * need.generates))
        for need, size in zip(needs, sizes, strict=True)
    ]


def committed_bytes(model: ServedModel) -> int:
    """Memory that the system reports as free but the model needs: mapped or not yet touched."""
    if isinstance(model, LoadedPooler):
        return model.info.weight_bytes
    stats, info = model.stats(), model.info
    size = stats.page_size
    untouched = info.kv_bytes(size * stats.pages_free, size * stats.windows.pages_free)
    return info.weight_bytes + untouched
