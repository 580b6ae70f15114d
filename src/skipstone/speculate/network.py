"""Drafting with a draft model or an EAGLE-3 head, for as long as another of its passes pays."""

import math
import time
from bisect import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from skipstone.backends.protocol import DraftNetwork, Floats
from skipstone.cache.store import Span, StateStore
from skipstone.engine.cost import CostModel, PassSize
from skipstone.engine.decoding.base import ChoiceState
from skipstone.speculate.draft import DraftBuilder
from skipstone.speculate.policy import DraftPolicy, chain_guesses

# A guess is filed by the probability that the network gave it, between these edges.
_EDGES = (0.05, 0.15, 0.3, 0.45, 0.6, 0.75, 0.87, 0.95, 0.99)
_PRIOR_GUESSES, _REMEMBERED_GUESSES = 4, 400
_REPLY_RATE, _OVERALL_RATE = 0.04, 0.01  # Of the running means of the guesses' chances.
_DEPTHS = (1, 3)  # The numbers of further passes that are weighed against stopping.
_TRIAL_SHARE = 0.004  # Of all time, for trying a network that seems not to pay.
_CATCH_UP_ROWS = 32  # A step's catching up takes no longer than this many of the target's rows.
_PAYBACK_TOKENS = 128  # Catching up is paid for by at most this much of the reply.
_USUAL_BACKLOG = 8


class _Kind(NamedTuple):
    """Guesses that are right about equally often."""

    band: int
    seconded: bool  # Lookup guessed the same.
    sampled: bool
    masked: bool


@dataclass(slots=True)
class _Record:
    """How the network is doing on one reply."""

    chance: float
    # The guesses of the last draft: what each assumed from `start` on, itself, and its kind.
    start: int = 0
    guesses: list[tuple[list[int], int, _Kind]] = field(default_factory=list)


class NetworkDrafter:
    def __init__(
        self,
        network: DraftNetwork,
        store: StateStore,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._network, self._store, self._clock = network, store, clock
        self._cost = CostModel()
        self._records: dict[ChoiceState, _Record] = {}
        self._tallies: dict[_Kind, tuple[float, float]] = {}  # The share right, and of how many.
        self._chance = 0.6
        self._trial_s = 0.0

    def earn(self, seconds: float) -> None:
        """The target has run for this long."""
        self._trial_s = min(self._trial_s + _TRIAL_SHARE * seconds, 1.0)

    def forget(self, choice: ChoiceState) -> None:
        self._records.pop(choice, None)

    def draft(self, chains: Sequence[DraftBuilder], budget: DraftPolicy) -> float:
        """Add to the chains for which it pays. Gives the seconds that it took."""
        began, network = self._clock(), self._network
        for chain in chains:
            self._settle(chain.choice)
        able = [chain for chain in chains if chain.room > 0]
        going = self._worthwhile(able, chains, budget, 0.0, self._opening_s) or self._trial(able)
        hidden: Floats | None = None
        reached: dict[DraftBuilder, int] = {}  # The positions that it has run.
        while going := [chain for chain in going if self._reserve(chain)]:
            if hidden is None:
                going, hidden = self._catch_up(going)
                if not going:
                    break
                reached = {chain: chain.span.start + 1 for chain in going}
            texts = [[*c.span.tokens, *c.choice.draft] for c in going]
            spans = {
                row: Span(c.span.state, reached[c], text[reached[c] - c.span.start :], 1)
                for row, (c, text) in enumerate(zip(going, texts, strict=True))
                if reached[c] < c.span.start + len(text)
            }
            started = self._clock()
            if spans:
                hidden[list(spans)] = network.follow(list(spans.values()), hidden[list(spans)])
            draws = [chain.choice.next_draw(row) for row, chain in enumerate(going)]
            guesses = network.guess(hidden, draws)
            if len(spans) == len(going):
                self._cost.observe(list(spans.values()), self._clock() - started)
                self._cost.update()
            reached = {chain: len(draw.history) for chain, draw in zip(going, draws, strict=True)}
            grown = [
                chain
                for chain, draw, guess in zip(going, draws, guesses, strict=True)
                if self._add(chain, *guess, draw.rule.temperature > 0, draw.mask is not None)
                and chain.room > 0
            ]
            further = self._worthwhile(grown, chains, budget, self._clock() - began, self._pass_s)
            hidden, going = hidden[[going.index(chain) for chain in further]], further
        return self._clock() - began

    def _worthwhile(
        self,
        able: Sequence[DraftBuilder],
        chains: Sequence[DraftBuilder],
        budget: DraftPolicy,
        spent_s: float,
        first_s: Callable[[Sequence[DraftBuilder]], float],
    ) -> list[DraftBuilder]:
        """Those of `able` for which to run another pass, rather than leave the rest to lookup."""
        hopeful = [c for c in able if c.chance * self._records[c.choice].chance >= budget.floor]
        if not hopeful or self._cost.passes < 4:  # Until it has been timed, it is always tried.
            return hopeful
        looked = {chain: chain.look_up(budget.floor)[1] for chain in chains}
        settled = [bid for chain in chains for bid in chain.bids]
        plain = {chain: chain_guesses(chain.chance, looked[chain]) for chain in chains}
        rate, least = budget.best(
            [*settled, *(b for bids in plain.values() for b in bids)], spent_s
        )
        for depth in _DEPTHS:
            better = {}
            for chain in hopeful:
                own, theirs = self._records[chain.choice].chance, looked[chain]
                if own > min([*theirs, 0.0][:depth]):
                    chances = [max(own, c) for c in [*theirs, *[0.0] * depth][:depth]]
                    better[chain] = chain_guesses(chain.chance, chances + theirs[depth:])
            if better:
                cost_s = first_s(list(better)) + (depth - 1) * self._pass_s(list(better))
                bids = [b for bids in (plain | better).values() for b in bids]
                found, least = budget.best([*settled, *bids], spent_s + cost_s)
                if found > rate:
                    return [chain for chain, own in better.items() if own[0].gain >= least]
        return []

    def _trial(self, able: Sequence[DraftBuilder]) -> list[DraftBuilder]:
        """Now and then one reply gets a guess anyway, or no change in the traffic would be seen."""
        if not able or self._trial_s < self._pass_s(able[:1]):
            return []
        chain = min(able, key=lambda chain: len(chain.choice.tokens))
        if self._trial_s < (cost_s := self._pass_s([chain], self._backlog(chain))):
            return []
        self._trial_s -= cost_s
        return [chain]

    def _backlog(self, chain: DraftBuilder) -> int:
        return chain.span.start - self._network.known(chain.span.state, chain.span.start)

    def _pass_s(self, chains: Sequence[DraftBuilder], more_rows: int = 0) -> float:
        rows, positions = len(chains) + more_rows, sum(chain.span.start for chain in chains)
        pairs = positions + more_rows * positions // (2 * len(chains))
        return self._cost.seconds(PassSize(rows, len(chains), positions, pairs))

    def _opening_s(self, chains: Sequence[DraftBuilder]) -> float:
        """A step's first pass. A long backlog is worked off once, for many steps."""
        rows = 0
        for chain in chains:
            backlog, steps = self._backlog(chain), min(chain.choice.draft_room, _PAYBACK_TOKENS) / 2
            rows += min(backlog, _USUAL_BACKLOG) + int(backlog / steps)
        return self._pass_s(chains, rows)

    def _reserve(self, chain: DraftBuilder) -> bool:
        length = len(chain.choice.tokens) + len(chain.tail)
        return self._store.reserve(chain.span.state, length)

    def _catch_up(self, chains: Sequence[DraftBuilder]) -> tuple[list[DraftBuilder], Floats]:
        """Read on to the first token that the target has not run. Gives those that got there."""
        left = int(_CATCH_UP_ROWS / min(1.0, self._network.size))
        spans, ready = [], []
        for backlog, _, chain in sorted((self._backlog(c), i, c) for i, c in enumerate(chains)):
            start, done = chain.span.start - backlog, backlog <= max(left, _USUAL_BACKLOG)
            if rows := backlog + 1 if done else max(0, left):
                tokens = chain.choice.tokens[start : start + rows]
                spans.append(Span(chain.span.state, start, tokens, int(done)))
            ready += [chain] * done
            left -= rows
        return ready, self._network.read(spans)

    def _add(
        self, chain: DraftBuilder, token: int, logprob: float, sampled: bool, masked: bool
    ) -> int:
        """Add the network's guess or lookup's, whichever is likelier."""
        tail, record = chain.tail, self._records[chain.choice]
        others, chances = chain.lookup.guess(tail, 1, 0.0)
        kind = _Kind(bisect(_EDGES, math.exp(logprob)), others == [token], sampled, masked)
        chance, _ = self._tallies.setdefault(kind, (math.exp(logprob), _PRIOR_GUESSES))
        record.guesses.append((tail, token, kind))
        record.chance += _REPLY_RATE * (chance - record.chance)
        self._chance += _OVERALL_RATE * (chance - self._chance)
        if others and chances[0] > chance and (grown := chain.add(others[0], chances[0])):
            return grown
        return chain.add(token, chance)

    def _settle(self, choice: ChoiceState) -> None:
        """Learn from the last draft's guesses, also from those that got no row."""
        record = self._records.get(choice) or self._records.setdefault(
            choice, _Record(self._chance)
        )
        since = choice.tokens[record.start :] if record.guesses else []
        for tail, token, kind in record.guesses:
            if len(since) > len(tail) and since[: len(tail)] == tail:
                share, count = self._tallies[kind]
                count = min(count + 1, _REMEMBERED_GUESSES)
                self._tallies[kind] = (share + ((since[len(tail)] == token) - share) / count, count)
        record.start, record.guesses = len(choice.tokens), []
