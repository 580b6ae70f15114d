"""What a pass of any number of rows costs on this machine, learned from the passes that it runs.

The scheduler's straight line will not do here: the first rows hide behind the reading of the
weights, and whether a guess pays depends on just where that ends.
"""

from bisect import bisect
from collections.abc import Sequence
from itertools import accumulate, pairwise
from operator import mul
from typing import NamedTuple

import numpy as np

from skipstone.cache.store import Span
from skipstone.engine.cost import attended_pairs

# The table is a straight line between these numbers of rows, and goes on straight after the last.
_STARTS = (1, 4, 8, 12, 16, 24, 32, 64)
_KNOTS = np.array(_STARTS, float)
_WIDTHS = np.diff(_KNOTS, append=np.inf)
# In units of the pass's fixed part, for a small model on two cores: that part; a row in each
# stretch; a row of logits; a position whose keys and values are read; and a row attending to one.
_PRIOR = np.array([1.0, 0.02, 0.02, 0.025, 0.03, 0.04, 0.05, 0.05, 0.05, 0.005, 1.3e-4, 2.5e-5])
_SLOPES, _HEAD = slice(1, -3), -3
_DOUBT = np.diag((_PRIOR * np.array([0, *[2.5] * len(_KNOTS), 0.5, 1, 1])) ** 2)
_LEAST, _MOST = _PRIOR / 30, _PRIOR * 30
# With every lesson, what was learned fades this much towards the prior. Otherwise rows that once
# looked dear, perhaps because another program ran, would never be tried again.
_FADE = 2e-3
_DRIFT = 0.025  # How much the whole machine's speed may change between two lessons.
_EAGER_PASSES, _STRIDE = 64, 12  # After the first passes, one in so many of a size is a lesson.
_COLD_PASSES = 2  # These also pay for touching memory for the first time.


class Work(NamedTuple):
    """What a pass's time depends on."""

    rows: int
    head_rows: int
    positions: int
    pairs: int

    @classmethod
    def of(cls, spans: Sequence[Span]) -> "Work":
        rows = head_rows = positions = pairs = 0
        for span in spans:
            count = len(span.tokens)
            rows += count
            head_rows += span.outputs
            positions += span.start + count
            pairs += attended_pairs(span.start, count)
        return cls(rows, head_rows, positions, pairs)


class PassTimes:
    """A Kalman filter over the table's shape, times a pace that follows the machine's load.

    A pass leaves the CPU's caches cold, so that even a small NumPy call takes 10 microseconds.
    Reading the table therefore makes none, and most passes of a familiar size are not learned from.
    """

    def __init__(self) -> None:
        self.passes = 0
        self._pace_s = 1.0
        self._shape = _PRIOR.copy()
        self._doubt = _DOUBT.copy()  # The covariance of the shape.
        self._noise = 0.05**2  # The variance of a time, as a share of it.
        self._learned_at = [0] * len(_STARTS)  # For each stretch, the last pass that ended in it.
        self._publish()

    def seconds(self, work: Work) -> float:
        rows, head_rows, positions, pairs = work
        head, position, pair = self._terms_s
        return self.rows_s(rows) + head * head_rows + position * positions + pair * pairs

    def rows_s(self, rows: float) -> float:
        """The table itself: a pass's layers, without attention or logits."""
        at = max(0, bisect(_STARTS, rows) - 1)
        return self._knots_s[at] + self._slopes_s[at] * (rows - _STARTS[at])

    def least_row_s(self, rows: int) -> float:
        """The least that a row adds to `rows_s`, past that many."""
        return min(self._slopes_s[max(0, bisect(_STARTS, rows) - 1) :])

    def output_s(self, context: float) -> float:
        """What a row's attention and logits add."""
        return self._terms_s[0] + self._terms_s[2] * context

    def observe(self, spans: Sequence[Span], seconds: float) -> None:
        self.passes += 1
        stretch = bisect(_STARTS, sum(len(span.tokens) for span in spans)) - 1
        if self.passes <= _EAGER_PASSES or self.passes - self._learned_at[stretch] >= _STRIDE:
            self._learned_at[stretch] = self.passes
            self._learn(Work.of(spans), seconds)
            self._publish()

    def _publish(self) -> None:
        base_s, *terms_s = (self._shape * self._pace_s).tolist()
        self._slopes_s: list[float] = terms_s[:_HEAD]
        self._terms_s: list[float] = terms_s[_HEAD:]
        widths = (end - start for start, end in pairwise(_STARTS))
        self._knots_s: list[float] = [*accumulate(map(mul, self._slopes_s, widths), initial=base_s)]

    def _learn(self, work: Work, seconds: float) -> None:
        terms, shape = _terms(work), self._shape
        expected = float(shape @ terms)
        error = max(seconds, 1e-9) / self._pace_s - expected
        doubt = self._doubt + 2 * _FADE * (_DOUBT - self._doubt)
        doubt += (_DRIFT**2 * shape)[:, None] * shape
        pull = doubt @ terms
        variance = float(terms @ pull) + self._noise * expected**2
        self._noise += 0.02 * (min((error / expected) ** 2, 4 * self._noise) + 1e-5 - self._noise)
        if self.passes <= _COLD_PASSES or error**2 > 9 * variance:
            # No shape explains this, so the whole machine has slowed down or sped up.
            self._pace_s *= 1 + error / expected
            return
        shape = shape + pull * (error / variance)
        scale = max(float(shape[0]), 0.5)
        self._pace_s *= scale
        shape = np.minimum(np.maximum(shape / scale, _LEAST), _MOST)
        self._shape = shape + _FADE * (_PRIOR - shape)
        self._doubt = (doubt - (pull / variance)[:, None] * pull) / scale**2


def _terms(work: Work) -> "np.ndarray[tuple[int], np.dtype[np.float64]]":
    terms = np.empty(len(_PRIOR))
    terms[0] = 1
    terms[_SLOPES] = np.minimum(np.maximum(work.rows - _KNOTS, 0), _WIDTHS)
    terms[_HEAD:] = work[1:]
    return terms
