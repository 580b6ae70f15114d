"""Drafting with a draft model or an EAGLE-3 head, for as long as another pass is worth its time."""

import math
from bisect import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from skipstone.backends.protocol import DraftNetwork, Floats
from skipstone.cache.store import Span, StateStore
from skipstone.engine.cost import CostModel, PassSize
from skipstone.engine.decoding.base import ChoiceState
from skipstone.speculate.draft import Draft
from skipstone.speculate.policy import DraftPolicy, chain_guesses

# Acceptance rates are learned by bucket of the probability that the network gave its guess.
_BUCKET_EDGES = (0.05, 0.15, 0.3, 0.45, 0.6, 0.75, 0.87, 0.95, 0.99)
_PRIOR_COUNT, _MAX_COUNT = 4, 400  # The guesses that a rate starts from, and averages over.
_CHOICE_EMA_RATE, _OVERALL_EMA_RATE = 0.04, 0.01  # Of the moving averages of acceptance.
_DEPTHS = (1, 3)  # The numbers of further passes that are weighed against stopping.
_EXPLORE_SHARE = 0.004  # Of all time, for trying a network that seems not to help.
_CATCH_UP_ROWS = 32  # In one step, the network's prefill costs at most this many target rows.
_AMORTIZE_TOKENS = 128  # That prefill is amortized over at most this many output tokens.
_USUAL_BACKLOG = 8  # Positions that the target has computed and the network has not.


class _Bucket(NamedTuple):
    """Guesses that are accepted about equally often."""

    confidence: int
    lookup_agrees: bool
    sampled: bool
    masked: bool


@dataclass(slots=True)
class _ChoiceStats:
    prob: float  # The moving average of its guesses' acceptance.
    # The last draft's guesses: the tokens that each assumed from `start` on, its own, its bucket.
    start: int = 0
    guesses: list[tuple[list[int], int, _Bucket]] = field(default_factory=list)


class NetworkDrafter:
    def __init__(
        self, network: DraftNetwork, store: StateStore, clock: Callable[[], float]
    ) -> None:
        self._network, self._store, self._clock = network, store, clock
        self._cost = CostModel()
        self._stats: dict[ChoiceState, _ChoiceStats] = {}
        self._acceptance: dict[_Bucket, tuple[float, float]] = {}  # (rate, count).
        self._mean_prob = 0.6
        self._explore_s = 0.0

    def add_target_time(self, seconds: float) -> None:
        self._explore_s = min(self._explore_s + _EXPLORE_SHARE * seconds, 1.0)

    def forget(self, choice: ChoiceState) -> None:
        self._stats.pop(choice, None)

    def draft(self, drafts: Sequence[Draft], policy: DraftPolicy) -> float:
        """Extend the drafts for which the network is worth running. Returns the time taken."""
        began, network = self._clock(), self._network
        for draft in drafts:
            self._learn(draft.choice)
        candidates = [draft for draft in drafts if draft.room > 0]
        active = self._select(candidates, drafts, policy, 0.0, self._first_pass_s)
        active = active or self._explore(candidates)
        hidden: Floats | None = None
        reached: dict[Draft, int] = {}  # The positions that the network has run.
        while active := [draft for draft in active if self._reserve(draft)]:
            if hidden is None:
                active, hidden = self._catch_up(active)
                if not active:
                    break
                reached = {draft: draft.span.start + 1 for draft in active}
            texts = [[*d.span.tokens, *d.choice.draft] for d in active]
            spans = {
                row: Span(d.span.state, reached[d], text[reached[d] - d.span.start :], 1)
                for row, (d, text) in enumerate(zip(active, texts, strict=True))
                if reached[d] < d.span.start + len(text)
            }
            started = self._clock()
            if spans:
                hidden[list(spans)] = network.decode(list(spans.values()), hidden[list(spans)])
            draws = [draft.choice.next_draw(row) for row, draft in enumerate(active)]
            sampled = network.sample(hidden, draws)
            if len(spans) == len(active):
                self._cost.observe(list(spans.values()), self._clock() - started)
                self._cost.update()
            reached = {draft: len(draw.history) for draft, draw in zip(active, draws, strict=True)}
            grown = [
                draft
                for draft, draw, guess in zip(active, draws, sampled, strict=True)
                if self._add(draft, *guess, draw.rule.temperature > 0, draw.mask is not None)
                and draft.room > 0
            ]
            further = self._select(grown, drafts, policy, self._clock() - began, self._pass_s)
            hidden, active = hidden[[active.index(draft) for draft in further]], further
        return self._clock() - began

    def _select(
        self,
        candidates: Sequence[Draft],
        drafts: Sequence[Draft],
        policy: DraftPolicy,
        spent_s: float,
        first_s: Callable[[Sequence[Draft]], float],
    ) -> list[Draft]:
        """The candidates for which another pass beats leaving the rest to lookup."""
        likely = [d for d in candidates if d.prob * self._stats[d.choice].prob >= policy.min_prob]
        if not likely or self._cost.passes < 4:  # Until it has been timed, it is always tried.
            return likely
        lookup_probs = {draft: draft.lookup_guesses(policy.min_prob)[1] for draft in drafts}
        added = [guess for draft in drafts for guess in draft.guesses]
        by_lookup = {draft: chain_guesses(draft.prob, lookup_probs[draft]) for draft in drafts}
        rate, cutoff = policy.best([*added, *chain(*by_lookup.values())], spent_s)
        for depth in _DEPTHS:
            by_network = {}
            for draft in likely:
                own, theirs = self._stats[draft.choice].prob, lookup_probs[draft]
                if own > min([*theirs, 0.0][:depth]):
                    probs = [max(own, p) for p in [*theirs, *[0.0] * depth][:depth]]
                    by_network[draft] = chain_guesses(draft.prob, probs + theirs[depth:])
            if by_network:
                cost_s = first_s(list(by_network)) + (depth - 1) * self._pass_s(list(by_network))
                guesses = chain(*(by_lookup | by_network).values())
                found, cutoff = policy.best([*added, *guesses], spent_s + cost_s)
                if found > rate:
                    return [draft for draft, own in by_network.items() if own[0].prob >= cutoff]
        return []

    def _explore(self, candidates: Sequence[Draft]) -> list[Draft]:
        """Now and then draft for one choice anyway, or no change in the traffic would be seen."""
        if not candidates or self._explore_s < self._pass_s(candidates[:1]):
            return []
        draft = min(candidates, key=lambda draft: len(draft.choice.tokens))
        if self._explore_s < (cost_s := self._pass_s([draft], self._backlog(draft))):
            return []
        self._explore_s -= cost_s
        return [draft]

    def _backlog(self, draft: Draft) -> int:
        return draft.span.start - self._network.num_cached(draft.span.state, draft.span.start)

    def _pass_s(self, drafts: Sequence[Draft], more_rows: int = 0) -> float:
        rows, positions = len(drafts) + more_rows, sum(draft.span.start for draft in drafts)
        pairs = positions + more_rows * positions // (2 * len(drafts))
        return self._cost.seconds(PassSize(rows, len(drafts), positions, pairs))

    def _first_pass_s(self, drafts: Sequence[Draft]) -> float:
        """The time of a step's first pass, with a long backlog amortized over later steps."""
        rows = 0
        for draft in drafts:
            backlog = self._backlog(draft)
            steps = min(draft.choice.draft_room, _AMORTIZE_TOKENS) / 2
            rows += min(backlog, _USUAL_BACKLOG) + int(backlog / steps)
        return self._pass_s(drafts, rows)

    def _reserve(self, draft: Draft) -> bool:
        length = len(draft.choice.tokens) + len(draft.tail)
        return self._store.reserve(draft.span.state, length)

    def _catch_up(self, drafts: Sequence[Draft]) -> tuple[list[Draft], Floats]:
        """Run the network over its backlog and one token more. Returns those that got there."""
        left = int(_CATCH_UP_ROWS / min(1.0, self._network.relative_cost))
        spans, ready = [], []
        for backlog, _, draft in sorted((self._backlog(d), i, d) for i, d in enumerate(drafts)):
            start, done = draft.span.start - backlog, backlog <= max(left, _USUAL_BACKLOG)
            if rows := backlog + 1 if done else max(0, left):
                tokens = draft.choice.tokens[start : start + rows]
                spans.append(Span(draft.span.state, start, tokens, int(done)))
            ready += [draft] * done
            left -= rows
        return ready, self._network.prefill(spans)

    def _add(self, draft: Draft, token: int, logprob: float, sampled: bool, masked: bool) -> int:
        """Add the network's guess or lookup's, whichever is likelier."""
        tail, stats = draft.tail, self._stats[draft.choice]
        others, probs = draft.lookup.guess(tail, 1, 0.0)
        confidence = bisect(_BUCKET_EDGES, math.exp(logprob))
        bucket = _Bucket(confidence, others == [token], sampled, masked)
        prob, _ = self._acceptance.setdefault(bucket, (math.exp(logprob), _PRIOR_COUNT))
        stats.guesses.append((tail, token, bucket))
        stats.prob += _CHOICE_EMA_RATE * (prob - stats.prob)
        self._mean_prob += _OVERALL_EMA_RATE * (prob - self._mean_prob)
        if others and probs[0] > prob and (grown := draft.add(others[0], probs[0])):
            return grown
        return draft.add(token, prob)

    def _learn(self, choice: ChoiceState) -> None:
        """Learn from the last draft's guesses, also from those that got no row."""
        if (stats := self._stats.get(choice)) is None:
            stats = self._stats[choice] = _ChoiceStats(self._mean_prob)
        since = choice.tokens[stats.start :] if stats.guesses else []
        for tail, token, bucket in stats.guesses:
            if len(since) > len(tail) and since[: len(tail)] == tail:
                rate, count = self._acceptance[bucket]
                accepted, count = since[len(tail)] == token, min(count + 1, _MAX_COUNT)
                self._acceptance[bucket] = (rate + (accepted - rate) / count, count)
        stats.start, stats.guesses = len(choice.tokens), []
