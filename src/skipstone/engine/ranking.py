"""Requests that keep only their best replies, and so send nothing until the last has ended."""

from dataclasses import replace

from skipstone.engine.request import ChoiceState, RequestState
from skipstone.types import Delta


def score(reply: ChoiceState, length: int | None = None) -> float:
    """A reply's merit, at its own length unless given another."""
    penalty: float = (length or reply.generated or 1) ** reply.job.params.length_penalty
    return reply.total / penalty


def best_deltas(job: RequestState) -> list[Delta]:
    """The deltas of the `n` best finished replies, indexed from the best."""
    best = sorted(job.finished, key=lambda reply: (-score(reply), reply.index))[: job.params.n]
    # A beam search that is left too few tokens to choose from repeats its last answer.
    best += best[-1:] * (job.params.n - len(best))
    shown = job.params.logprobs is not None
    return [
        replace(delta, index=index, logprobs=delta.logprobs if shown else None)
        for index, reply in enumerate(best)
        for delta in reply.held
    ]
