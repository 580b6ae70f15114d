"""Examples laid end to end, as the head reads them."""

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
    """A slot is a position p from 1 on: token p beside the target's states at p - 1.

    A row is a slot in a reply. Only rows are drafted from; the other slots are only attended to.
    """

    lengths: list[int]  # Each example's slots.
    tokens: Tensor  # By slot, as are the next two.
    positions: Tensor
    states: Tensor  # [slots, taps, hidden]
    offsets: Tensor  # By row, as are the rest.
    example_index: Tensor  # The example's index.
    remaining: Tensor  # How many more rows the example has.
    top_ids: Tensor  # [rows, TOP_K]: the target's distribution over token p + 1.
    top_logprobs: Tensor


def collate(examples: Sequence[Example], device: torch.device) -> PackedBatch:
    def joined(parts: Sequence[NDArray[Any]]) -> Tensor:
        return torch.from_numpy(np.concatenate(parts)).to(device)

    lengths = [len(e.token_ids) - 2 for e in examples]
    rows = [len(e.top_ids) for e in examples]
    ends = np.cumsum(lengths)
    return PackedBatch(
        lengths=lengths,
        tokens=joined([e.token_ids[1:-1] for e in examples]).long(),
        positions=joined([np.arange(1, length + 1) for length in lengths]),
        # torch does not know NumPy's bf16, so the bits cross as integers.
        states=joined([e.hidden_states[:-1].view(np.int16) for e in examples]).view(torch.bfloat16),
        offsets=joined([np.arange(end - n, end) for end, n in zip(ends, rows, strict=True)]),
        example_index=joined([np.full(n, index) for index, n in enumerate(rows)]),
        remaining=joined([np.arange(n - 1, -1, -1) for n in rows]),
        top_ids=joined([e.top_ids for e in examples]).long(),
        top_logprobs=joined([e.top_logprobs for e in examples]),
    )
