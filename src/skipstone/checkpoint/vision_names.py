"""One name and one layout for each tensor of a vision tower, however it was saved."""

import math

from skipstone.checkpoint.multimodal import is_vision_tensor
from skipstone.checkpoint.stored import StoredTensor

_GEMMA_PROJECTION = "multi_modal_projector.mm_input_projection"


def vision_name(name: str) -> str:
    """Without `model.` in front, and without the level that SigLIP had before transformers 5."""
    return name.removeprefix("model.").replace("vision_tower.vision_model.", "vision_tower.", 1)


def vision_entry(name: str, stored: StoredTensor) -> tuple[str, StoredTensor]:
    """Every weight becomes a matrix [outputs, inputs]. Other tensors are left as they are."""
    if not is_vision_tensor(name):
        return name, stored
    name = vision_name(name)
    if name == f"{_GEMMA_PROJECTION}_weight":
        return f"{_GEMMA_PROJECTION}.weight", stored.transposed()
    file, dtype, shape, start, _ = stored
    # A convolution whose stride is its size is a linear layer over each patch.
    if len(shape) > 3 and stored == StoredTensor.row_major(file, dtype, shape, start):
        return name, StoredTensor.row_major(file, dtype, (shape[0], math.prod(shape[1:])), start)
    return name, stored
