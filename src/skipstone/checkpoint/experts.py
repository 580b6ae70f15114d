"""Gives each expert of a stacked tensor the name that it has when experts are stored apart."""

import re
from collections.abc import Iterator, Mapping

from skipstone.checkpoint.stored import StoredTensor
from skipstone.storage.safetensors import TYPES

# The suffix marks a bias, or a part of a quantized weight: gate_up_proj_bias, down_proj_scales.
_STACK = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)(_\w+)?")
_PROJECTIONS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_MAX_EXPERTS = 2**17


def unstack_experts(
    tensors: Mapping[str, StoredTensor], model_type: object
) -> Iterator[tuple[str, StoredTensor]]:
    """Most families stack [experts, outputs, inputs], with all of gate's outputs before up's.

    In gpt-oss the outputs of gate and up alternate, and floats are [experts, inputs, outputs].
    """
    is_gpt_oss = model_type == "gpt_oss"
    for name, stack in tensors.items():
        match = _STACK.fullmatch(name) if ".experts." in name else None
        if not match or stack.dtype not in TYPES or len(stack.shape) < 2 or 0 in stack.shape:
            continue
        owner, kind, suffix = match.groups("")
        projections, last = _PROJECTIONS[kind], "bias" if suffix == "_bias" else f"weight{suffix}"
        transposed = is_gpt_oss and not suffix
        count, outputs = stack.shape[0], stack.shape[-1 if transposed else 1]
        is_scales = "_scale" in suffix
        if is_scales and not _whole_tiles(
            tensors.get(f"{owner}.{kind}"), outputs, len(projections)
        ):
            continue
        shared = is_scales and outputs == 1  # One scale for both gate and up.
        if (outputs % len(projections) and not shared) or count > _MAX_EXPERTS:
            continue
        each = outputs // len(projections)
        for expert in range(count):
            whole = stack.at(expert).transposed() if transposed else stack.at(expert)
            for index, projection in enumerate(projections):
                rows = range(index * each, (index + 1) * each)
                if is_gpt_oss:
                    rows = range(index, outputs, len(projections))
                yield f"{owner}.{expert}.{projection}.{last}", whole if shared else whole.rows(rows)


def _whole_tiles(weights: StoredTensor | None, scale_rows: int, projections: int) -> bool:
    """False if a row of scales may serve outputs of both gate and up, and so cannot be split."""
    if weights is None or len(weights.shape) < 2 or 1 in (scale_rows, projections):
        return True
    tile, rest = divmod(weights.shape[1], scale_rows)
    return not rest and tile.bit_count() == 1
