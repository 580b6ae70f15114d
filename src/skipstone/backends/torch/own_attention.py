"""A model's own attention, for the trial's reference and the serial runner, with float32 scores.

In 16 bits, transformers' eager attention rounds the scores to that type. Qwen2's biases bring them
near 65,000, where bfloat16 has steps of 256, and the softmax of those is noise.
"""

import sys
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask

_NAME = "skipstone_float32"


def use_own_attention(network: Any, dtype: torch.dtype) -> None:
    """A model that does not follow transformers' attention interface stays as it is."""
    network.set_attn_implementation("eager" if dtype == torch.float32 else _NAME)


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **named: Any
) -> tuple[Tensor, None]:
    # Each architecture's file has its own function, with its soft cap, its sinks and the like.
    source = sys.modules[type(module).forward.__module__]
    attend = getattr(source, "eager_attention_forward", sdpa_attention_forward)
    attended, _ = attend(module, query.float(), key.float(), value.float(), *args, **named)
    return attended.to(value.dtype), None


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, eager_mask)
