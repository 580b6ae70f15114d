"""Running a request again after its replica has died, and passing on only what is new."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from skipstone.engine.events import Failure, ProbeRows
from skipstone.types import Delta

ReplicaEvent: TypeAlias = Delta | ProbeRows | Failure


class _DivergedError(Exception):
    pass


@dataclass
class _SentSeries:
    """The tokens, characters or rows sent so far. Another run may chunk them differently."""

    sent: list[Any] = field(default_factory=list)
    seen: int = 0  # In this run.

    def count_repeats(self, piece: Sequence[Any]) -> int:
        """Record the piece, and return how many of its first items were sent already."""
        old = self.sent[self.seen : self.seen + len(piece)]
        if old != list(piece[: len(old)]):
            raise _DivergedError
        self.sent += piece[len(old) :]
        self.seen += len(piece)
        return len(old)


@dataclass
class _SentChoice:
    series: defaultdict[str, _SentSeries] = field(default_factory=lambda: defaultdict(_SentSeries))
    begun: bool = False
    finished: bool = False


class ReplayFilter:
    """Passes on each of a request's events once, however often the request is run."""

    def __init__(self, choices: int) -> None:
        self._choices = [_SentChoice() for _ in range(choices)]
        self._rows = _SentSeries()
        self._last: Delta | None = None  # The final delta, held back until a run gives the usage.

    def restart(self) -> None:
        self._rows.seen = 0
        for choice in self._choices:
            for series in choice.series.values():
                series.seen = 0

    def drop_repeats(self, items: Iterable[ReplicaEvent]) -> list[ReplicaEvent]:
        fresh: list[ReplicaEvent | None] = []
        try:
            for item in items:
                if isinstance(item, Delta):
                    fresh.append(self._filter_delta(item))
                else:
                    fresh.append(self._filter_rows(item) if isinstance(item, ProbeRows) else item)
        except _DivergedError:
            fresh.append(
                Failure(
                    "The replica that began this reply has died, and another gave a different one. "
                    "Send the request again, and check that all nodes have the same model."
                )
            )
        return [item for item in fresh if item is not None]

    def _filter_rows(self, part: ProbeRows) -> ProbeRows | None:
        count = len(next(iter(part.hidden.values()), ()))
        old = self._rows.count_repeats([None] * count)
        if count and old == count:
            return None
        return replace(part, hidden={layer: rows[old:] for layer, rows in part.hidden.items()})

    def _filter_delta(self, delta: Delta) -> Delta | None:
        choice = self._choices[delta.index]
        rest = self._unsent_part(choice, delta)
        if delta.finish_reason and any(s.seen < len(s.sent) for s in choice.series.values()):
            raise _DivergedError
        if choice.finished:
            # Choices may end in another order this time, and the usage must be on the last delta.
            return replace(self._last, usage=delta.usage) if delta.usage and self._last else None
        choice.finished = delta.finish_reason is not None
        if delta.usage is None and all(each.finished for each in self._choices):
            self._last = rest
            return None
        has_output = (
            rest.text or rest.token_ids or rest.captures or rest.trace or rest.finish_reason
        )
        begun, choice.begun = choice.begun, True
        return rest if has_output or not begun else None

    def _unsent_part(self, choice: _SentChoice, delta: Delta) -> Delta:
        series, trace = choice.series, delta.trace
        tokens = series["tokens"].count_repeats(delta.token_ids)
        chars = series["text"].count_repeats(delta.text)
        captures = series["captures"].count_repeats(delta.captures) if delta.captures else 0
        traced = series["trace"].count_repeats([line.token_id for line in trace]) if trace else 0
        if not (tokens or chars or captures or traced or (choice.begun and delta.prompt_logprobs)):
            return delta
        return replace(
            delta,
            text=delta.text[chars:],
            token_ids=delta.token_ids[tokens:],
            logprobs=delta.logprobs and delta.logprobs[tokens:],
            prompt_logprobs=None if choice.begun else delta.prompt_logprobs,
            captures=delta.captures[captures:],
            trace=trace and trace[traced:],
        )
