"""Decides which texts go into a pooling model's next pass. It reads no clock."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Generic, TypeVar

from skipstone.engine.host.cores import SLICE_S
from skipstone.pooling.base import PoolingInfo, Slice

# A pass that nothing else waits for. A query that arrives meanwhile waits for the rest of it.
_LONG_PASS_S = 0.08
_SHORT_PASS_S = 1.2 * SLICE_S  # One pass fills a turn on shared cores.
_MAX_WHOLE_PASS_S = 0.5
# With fewer tokens than these, a pass would spend much of its time on reading the weights.
_MIN_SHORT_TOKENS, _MIN_LONG_TOKENS = 48, 256
_MAX_TOKENS = 4096  # This bounds the memory for activations.
_FIRST_GUESS = 5e10  # Multiply-adds a second on one thread.


class QueuedTexts:
    """How far the texts of one job have got."""

    def __init__(self, lengths: Sequence[int]) -> None:
        self._starts = [*accumulate(lengths, initial=0)]
        self.computed = 0  # The texts that have been in a pass.

    @property
    def texts_left(self) -> int:
        return len(self._starts) - 1 - self.computed

    def tokens(self, count: int) -> int:
        """The length of the next `count` texts."""
        return self._starts[self.computed + count] - self._starts[self.computed]

    def fitting(self, tokens: int) -> int:
        """How many of the next texts fit in so many tokens."""
        stop = bisect_right(self._starts, self._starts[self.computed] + tokens) - 1
        return max(0, stop - self.computed)


Job = TypeVar("Job", bound=QueuedTexts)


class PoolingScheduler(Generic[Job]):
    """Serves the job with the least work left, and the oldest in at least every other pass.

    So a query overtakes a bulk of documents, and no stream of queries can starve the bulk.
    """

    def __init__(self, info: PoolingInfo) -> None:
        self.jobs: list[Job] = []  # Oldest first.
        self._tokens_per_s = _FIRST_GUESS * info.threads / max(1, info.multiply_adds)
        self._oldest_is_due = False

    def budget(self, short: bool) -> Slice:
        """The size of a pass. It should be `short` while another model waits for the cores."""
        seconds = _SHORT_PASS_S if short else _LONG_PASS_S
        least = _MIN_SHORT_TOKENS if short else _MIN_LONG_TOKENS
        return Slice(seconds, min(_MAX_TOKENS, max(least, int(self._tokens_per_s * seconds))))

    def needs_slices(self, tokens: int, short: bool) -> bool:
        """Whether a pass would take far too long, as one of a long text does. Slices are slower."""
        return tokens / self._tokens_per_s > (3 * _SHORT_PASS_S if short else _MAX_WHOLE_PASS_S)

    def observe(self, tokens: int, seconds: float) -> None:
        """Record a pass's time. A small pass says little about the rate of a full one."""
        if 2 * tokens >= self.budget(short=True).tokens:
            self._tokens_per_s += 0.3 * (tokens / max(seconds, 1e-6) - self._tokens_per_s)

    def plan(self, budget: int) -> list[tuple[Job, int]]:
        """Each job of the next pass, and how many of its texts. One text may exceed the budget."""
        oldest = self.jobs[0]
        order = sorted(self.jobs, key=lambda job: job.tokens(job.texts_left))
        if self._oldest_is_due:
            order.sort(key=lambda job: job is not oldest)
        # Only the first may be left unfinished, so that no answer waits for part of another job.
        first = max(1, order[0].fitting(budget))
        plan = [(order[0], first)]
        budget -= order[0].tokens(first)
        for job in order[1:]:
            if (budget := budget - job.tokens(job.texts_left)) < 0:
                break
            plan.append((job, job.texts_left))
        self._oldest_is_due = all(job is not oldest for job, _ in plan)
        return plan
