"""Training examples packed end to end, without padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from skipstone.train.examples import Example


@dataclass(frozen=True)
class PackedBatch:
    """The head's input at position p, from 1 on, is token p and the target's states at p - 1.

    A row is an input inside a reply. Drafts start only at rows; other inputs are only attended to.
    """

    lengths: list[int]  # The number of inputs in each example.
    # One entry for each input:
    tokens: Tensor
    positions: Tensor
    states: Tensor  # [inputs, taps, hidden]
    # One entry for each row:
    offsets: Tensor  # The row's index among the inputs.
    example_index: Tensor
    remaining: Tensor  # How many rows follow in the same example.
    top_ids: Tensor  # [rows, TOP_K]: the target's distribution over token p + 1.
    top_logprobs: Tensor


def collate(examples: Sequence[Example], device: torch.device) -> PackedBatch:
    def concat(parts: Sequence[NDArray[Any]]) -> Tensor:
        return torch.from_numpy(np.concatenate(parts)).to(device)

    lengths = [len(e.token_ids) - 2 for e in examples]
    rows = [len(e.top_ids) for e in examples]
    ends = np.cumsum(lengths)
    return PackedBatch(
        lengths=lengths,
        tokens=concat([e.token_ids[1:-1] for e in examples]).long(),
        positions=concat([np.arange(1, length + 1) for length in lengths]),
        # torch does not know NumPy's bf16, so the bits cross as integers.
        states=concat([e.hidden_states[:-1].view(np.int16) for e in examples]).view(torch.bfloat16),
        offsets=concat([np.arange(end - n, end) for end, n in zip(ends, rows, strict=True)]),
        example_index=concat([np.full(n, index) for index, n in enumerate(rows)]),
        remaining=concat([np.arange(n - 1, -1, -1) for n in rows]),
        top_ids=concat([e.top_ids for e in examples]).long(),
        top_logprobs=concat([e.top_logprobs for e in examples]),
    )
