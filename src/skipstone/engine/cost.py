"""What a step costs on this machine, learned from the steps that it has run."""

import math
from collections import deque
from dataclasses import astuple, dataclass

import numpy as np


@dataclass(frozen=True, slots=True)
class StepCost:
    """Seconds, as a linear function of a step's work."""

    base_s: float  # Reading the weights once.
    row_s: float
    head_row_s: float
    pair_s: float  # One row attending to one position.

    def span_s(self, start: int, rows: int, head_rows: int) -> float:
        """What a span of `rows` tokens from position `start` adds to a step."""
        pairs = attended_pairs(start, rows)
        return rows * self.row_s + head_rows * self.head_row_s + pairs * self.pair_s


def attended_pairs(start: int, rows: int) -> int:
    return rows * start + rows * (rows + 1) // 2


# A small model on a slow machine. Once a step has been timed, only the proportions matter.
_PRIOR = StepCost(base_s=20e-3, row_s=2.5e-3, head_row_s=0.4e-3, pair_s=1.5e-6)
_PRIOR_WEIGHT = 1e-4
_FADE = 0.8  # What is left of a measurement's weight after each later step...
_MIN_WEIGHT = 0.01  # ...down to this, so that a long reply does not erase what prompts cost.
_LEAST_REACH = 16


class CostModel:
    """Keeps a recent measurement for each size of step, and fits a `StepCost` to them on demand.

    True costs bend: a few rows hide behind the reading of the weights, and other programs come and
    go. Weighting recent steps makes the line right where the engine is working now.
    """

    def __init__(self) -> None:
        self._steps = 0
        self._last_rows: deque[int] = deque(maxlen=4)
        self._recent: dict[tuple[int, int], tuple[int, int, int, int, float]] = {}

    def observe(self, rows: int, head_rows: int, pairs: int, seconds: float) -> None:
        self._steps += 1
        self._last_rows.append(rows)
        size = (rows.bit_length(), pairs.bit_length())
        self._recent[size] = (self._steps, rows, head_rows, pairs, max(seconds, 1e-9))

    def reach(self) -> int:
        """The most rows that the fit can be trusted for.

        Steps of 1 to 4 rows all take the same time, so after a run of them a row looks free.
        Chunks that at most double are never far from one that has just been timed.
        """
        return max(_LEAST_REACH, 2 * max(self._last_rows, default=0))

    def fit(self) -> StepCost:
        if not self._recent:
            return _PRIOR
        table = np.array(list(self._recent.values()))
        weights = np.maximum(_FADE ** (self._steps - table[:, 0]), _MIN_WEIGHT)
        # The unknowns are factors on the prior's terms, and each equation is divided by its own
        # time. With errors relative, a step that was held up for seconds counts for little.
        prior = np.array(astuple(_PRIOR))
        terms = np.column_stack([np.ones(len(table)), table[:, 1:4]]) * prior / table[:, 4:]
        totals = terms.sum(axis=1)
        scale = math.exp(np.average(np.log(totals), weights=weights))
        terms /= scale
        normal = terms.T @ (terms * weights[:, None]) + _PRIOR_WEIGHT * np.eye(4)
        target = weights @ terms + _PRIOR_WEIGHT
        kept = np.ones(4, dtype=bool)
        while True:  # No work takes negative time: drop such terms and fit the others again.
            factors = np.zeros(4)
            factors[kept] = np.linalg.solve(normal[np.ix_(kept, kept)], target[kept])
            if factors.min() >= 0:
                return StepCost(*(factors * prior / scale).tolist())
            kept[factors.argmin()] = False
