"""What a pass of any number of rows costs on this machine, learned from the passes that it runs.

The scheduler's straight line will not do here: the first rows hide behind the reading of the
weights, and whether a guess pays depends on just where that ends.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from skipstone.backends.protocol import Span
from skipstone.engine.cost import attended_pairs

# The table is a straight line between these numbers of rows, and goes on straight after the last.
_KNOTS = np.array([1.0, 4, 8, 12, 16, 24, 32, 64])
_WIDTHS = np.diff(_KNOTS, append=np.inf)
# In units of the pass's fixed part, for a small model on two cores: that part; a row in each
# stretch; a row of logits; a position whose keys and values are read; and a row attending to one.
_PRIOR = np.array([1.0, 0.02, 0.02, 0.025, 0.03, 0.04, 0.05, 0.05, 0.05, 0.005, 1.3e-4, 2.5e-5])
_SLOPES, _HEAD, _PAIR = slice(1, -3), -3, -1
_DOUBT = np.diag((_PRIOR * np.array([0, *[1.5] * len(_KNOTS), 0.5, 1, 1])) ** 2)
_LEAST, _MOST = _PRIOR / 30, _PRIOR * 30
# With every pass, what was learned fades this much towards the prior. Otherwise rows that once
# looked dear, perhaps because another program ran, would never be tried again.
_FADE = 5e-4
_DRIFT = 0.015  # How much the whole machine's speed may change between two passes.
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
    """A Kalman filter over the table's shape, times a pace that follows the machine's load."""

    def __init__(self) -> None:
        self.passes = 0
        self._pace_s = 1.0
        self._shape = _PRIOR.copy()
        self._doubt = _DOUBT.copy()  # The covariance of the shape.
        self._noise = 0.05**2  # The variance of a time, as a share of it.

    def seconds(self, work: Work) -> float:
        return self._pace_s * float(self._shape @ _terms(work))

    def row_seconds(self, rows: int, count: int, context: float) -> list[float]:
        """What each of `count` more rows with logits adds to a pass that has `rows`."""
        shape = self._shape
        stretches = _KNOTS.searchsorted(np.arange(rows, rows + count), "right") - 1
        each = shape[_SLOPES][stretches] + (shape[_HEAD] + shape[_PAIR] * context)
        seconds: list[float] = (each * self._pace_s).tolist()
        return seconds

    def observe(self, work: Work, seconds: float) -> None:
        self.passes += 1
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
