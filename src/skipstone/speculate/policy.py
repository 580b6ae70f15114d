"""Which guesses get a row: those that make the step yield the most tokens a second."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple, Self

from skipstone.backends.protocol import Span
from skipstone.speculate.timing import PassTimes, Work

MOST_ROWS = 64  # For all the guesses of a step.
# A wasted row is priced this much above the table. Alone, so that an error in the table or in a
# chance forgoes a small gain rather than makes a small loss. In company far more, since it delays
# every reply, and a batch is not done until its slowest one is, whatever the others gained.
_WASTE_ALONE, _WASTE_IN_COMPANY = 0.2, 2.0
_LEAST_GAIN = 0.02


class Bid(NamedTuple):
    """A guess, with the tokens that a grammar would force after it."""

    gain: float  # The chance that it saves a pass: that it and all guesses before it are right.
    rows: float  # What it is expected to add to the rows that the reply takes in the end.


class Budget:
    """The prices of one step."""

    def __init__(self, streams: int, step_s: float, row_s: Sequence[float]) -> None:
        """Without guesses, `streams` replies get a token each in `step_s`."""
        self._streams, self._step_s = streams, step_s
        self._totals = [0.0, *accumulate(row_s)]
        self._waste = waste = _WASTE_ALONE + _WASTE_IN_COMPANY * (1 - 1 / streams)
        price = min(row_s) * streams / step_s  # Of the cheapest row, in tokens.
        # No bid with a smaller gain can pay.
        self.floor = max(_LEAST_GAIN, price * (1 + waste) / (1 + price * waste))

    @classmethod
    def of(cls, times: PassTimes, replies: Sequence[Span], other_rows: int) -> Self:
        """For a pass that extends `replies`, and also has `other_rows` of prompts.

        Those use up the cheap rows. But a token is worth only what it takes in a pass without them.
        """
        work = Work.of(replies)
        context = work.positions / len(replies)
        row_s = times.row_seconds(work.rows + other_rows, MOST_ROWS, context)
        return cls(len(replies), times.seconds(work), row_s)

    def best(self, bids: Sequence[Bid], spent_s: float = 0.0) -> tuple[float, float]:
        """The most tokens a second that some of `bids` give, and the least gain among those.

        A reply's bids never gain more than its earlier ones, so that keeps a prefix of each draft.
        """
        totals, tokens, rows = self._totals, float(self._streams), 0.0
        seconds = self._step_s + spent_s
        rate, least = tokens / seconds, float("inf")
        for gain, more in sorted(bids, reverse=True):
            if rows + more > MOST_ROWS:
                break
            rows_s = totals[round(rows + more)] - totals[round(rows)]
            seconds += rows_s * (1 + self._waste * (1 - gain))
            tokens, rows = tokens + gain, rows + more
            if tokens / seconds > rate:
                rate, least = tokens / seconds, gain
        return rate, least
