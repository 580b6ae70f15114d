"""The training loss, and the acceptance length that it stands in for."""

from collections.abc import Iterable

import torch
from torch import Tensor

from skipstone.train.eagle3.batch import PackedBatch
from skipstone.train.eagle3.head import Eagle3Head

DRAFT_TOKENS = 5  # The length of the drafts that acceptance is measured with.
# A draft counts only if it is the very token that the target picks, so the head learns a sharpened
# distribution. A one-hot target would discard what the other likely tokens teach.
_TEMPERATURE = 0.7


def loss(
    head: Eagle3Head,
    batch: PackedBatch,
    depth: int,
    dtype: torch.dtype,
    rng: torch.Generator | None,
) -> Tensor:
    """The cross-entropy from the target's distribution, averaged over every drafted token."""
    columns = torch.searchsorted(head.token_ids, batch.top_ids).clamp_(max=len(head.token_ids) - 1)
    known = head.token_ids[columns] == batch.top_ids
    probs = (batch.top_logprobs / _TEMPERATURE).softmax(-1) * known
    terms = [
        (step.logits.log_softmax(-1).gather(1, columns[step.rows]) * probs[step.rows]).sum(1)
        for step in head.unroll(batch, depth, dtype, rng)
    ]
    return -torch.cat(terms).mean()


@torch.no_grad()
def acceptance(
    head: Eagle3Head, batches: Iterable[PackedBatch], dtype: torch.dtype
) -> tuple[float, list[float]]:
    """The acceptance length, and the rate at each draft position given that all before it passed.

    This replays greedy decoding, in which a draft starts only where the one before it ended. A mean
    over all positions would be higher, since most of those lie inside easy runs.
    """
    runs, tokens = [], 0
    for batch in batches:
        accepted = torch.zeros_like(batch.offsets)
        for step in head.unroll(batch, DRAFT_TOKENS, dtype):
            accepted[step.origins] += step.correct
        counts, remaining, row = accepted.tolist(), batch.remaining.tolist(), 0
        while row < len(counts):
            runs.append(counts[row])
            row += 1 + min(counts[row], remaining[row])
        tokens += len(counts)
    reached = [sum(run >= depth for run in runs) for depth in range(DRAFT_TOKENS + 1)]
    by_depth = [reached[depth + 1] / max(1, reached[depth]) for depth in range(DRAFT_TOKENS)]
    return tokens / len(runs), by_depth
