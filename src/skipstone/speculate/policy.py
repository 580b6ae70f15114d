"""Which guesses get a row: those that make the step yield the most tokens a second."""

from collections.abc import Sequence
from typing import NamedTuple

from skipstone.cache.store import Span
from skipstone.engine.cost import CostModel, PassSize

_MOST_ROWS = 64  # For all the guesses of a step.
# A wasted row is priced this much above the table. Alone, so that an error in the table or in a
# chance forgoes a small gain rather than makes a small loss. In company far more, since it delays
# every reply, and a batch is not done until its slowest one is, whatever the others gained.
_WASTE_ALONE, _WASTE_IN_COMPANY = 0.2, 2.0
_LEAST_GAIN = 0.02


class Guess(NamedTuple):
    """A guess, with the tokens that a grammar would force after it."""

    gain: float  # The chance that it saves a pass: that it and all guesses before it are right.
    rows: float  # What it is expected to add to the rows that the reply takes in the end.


def chain_guesses(gain: float, chances: Sequence[float]) -> list[Guess]:
    """For guesses with these chances, after a draft that is all right with the chance `gain`."""
    return [Guess(gain := gain * chance, 1) for chance in chances]


class DraftPolicy:
    """The prices of a step that extends `replies`, and also has `other_rows` of prompts.

    Those use up the cheap rows. But a token is worth only what it takes in a pass without them.
    """

    def __init__(self, cost: CostModel, decodes: Sequence[Span], other_rows: int) -> None:
        size, streams = PassSize.of(decodes), len(decodes)
        self._cost, self._streams, self._rows = cost, streams, size.rows + other_rows
        self._step_s = cost.seconds(size)
        self._output_s = cost.output_row_s(size.positions / streams)
        self._waste = waste = _WASTE_ALONE + _WASTE_IN_COMPANY * (1 - 1 / streams)
        # Of the cheapest row, in tokens. No bid that gains less than `floor` can pay for it.
        price = (cost.min_row_s(self._rows) + self._output_s) * streams / self._step_s
        self.floor = max(_LEAST_GAIN, price * (1 + waste) / (1 + price * waste))

    def best(self, bids: Sequence[Guess], spent_s: float = 0.0) -> tuple[float, float]:
        """The most tokens a second that some of `bids` give, and the least gain among those.

        A reply's bids never gain more than its earlier ones, so that keeps a prefix of each draft.
        """
        table_s, tokens, rows = self._cost.layers_s, float(self._streams), float(self._rows)
        seconds = self._step_s + spent_s
        rate, least = tokens / seconds, float("inf")
        for gain, more in sorted(bids, reverse=True):
            if gain < _LEAST_GAIN or rows + more > self._rows + _MOST_ROWS:
                break
            rows_s = table_s(rows + more) - table_s(rows) + more * self._output_s
            seconds += rows_s * (1 + self._waste * (1 - gain))
            tokens, rows = tokens + gain, rows + more
            if tokens / seconds > rate:
                rate, least = tokens / seconds, gain
        return rate, least
