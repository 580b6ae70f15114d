"""The engine's drafter: lookup, a network if there is one, and the policy between them."""

import logging
import time
from collections.abc import Callable, Sequence

from skipstone.backends.protocol import Backend
from skipstone.cache.store import Span
from skipstone.engine.cost import CostModel
from skipstone.engine.decoding.base import ChoiceState
from skipstone.engine.runner import Batch
from skipstone.speculate.draft import LONGEST, DraftBuilder
from skipstone.speculate.lookup import NgramLookup, new_history
from skipstone.speculate.network import NetworkDrafter
from skipstone.speculate.policy import DraftPolicy, chain_guesses

logger = logging.getLogger(__name__)

# Under a load at which only near-certain guesses pay, asking lookup about every reply at every step
# would cost more than it finds. Such guesses come in runs, so a glance now and then catches them.
_HIGH_FLOOR, _GLANCE_STEPS = 0.5, 4


class Speculator:
    def __init__(self, backend: Backend, clock: Callable[[], float] = time.perf_counter) -> None:
        self._history = new_history()
        self._lookups: dict[ChoiceState, NgramLookup] = {}
        self._steps = 0
        self._longest = backend.info.max_draft_tokens or LONGEST
        self._promising: set[ChoiceState] = set()  # Those that had a guess at the last step.
        self._network = backend.drafter and NetworkDrafter(backend.drafter, backend.state, clock)

    def draft(self, replies: Batch, other_rows: int, cost: CostModel) -> None:
        cost.update()
        budget = DraftPolicy(cost, [span for _, span in replies], other_rows)
        self._steps += 1
        if budget.floor > _HIGH_FLOOR and self._steps % _GLANCE_STEPS and not self._network:
            replies = [(choice, span) for choice, span in replies if choice in self._promising]
        chains = [
            DraftBuilder(choice, span, self._lookup(choice), self._longest)
            for choice, span in replies
        ]
        spent_s = self._run_network(chains, budget)
        found = [(chain, *chain.look_up(budget.floor)) for chain in chains]
        found = [
            (chain, tokens, chances) for chain, tokens, chances in found if tokens or chain.bids
        ]
        self._promising = {chain.choice for chain, _, _ in found}
        if not found:
            return
        bids = [
            bid for c, _, chances in found for bid in (*c.bids, *chain_guesses(c.chance, chances))
        ]
        # A first cut, so that no grammar is asked about guesses that could not get a row.
        _, least = budget.best(bids, spent_s)
        for chain, tokens, chances in found:
            chain.add_all(tokens, chances, least)
        _, least = budget.best([bid for chain in chains for bid in chain.bids], spent_s)
        for chain in chains:
            if chain.bids:
                chain.keep(least)

    def observe(self, spans: Sequence[Span], seconds: float) -> None:
        if self._network:
            self._network.earn(seconds)

    def retire(self, choice: ChoiceState) -> None:
        if choice in self._lookups:
            self._lookup(choice).publish()
            del self._lookups[choice]
        self._promising.discard(choice)
        if self._network:
            self._network.forget(choice)

    def _lookup(self, choice: ChoiceState) -> NgramLookup:
        if (lookup := self._lookups.get(choice)) is None:
            prompt = choice.request.prompt
            lookup = self._lookups[choice] = NgramLookup(self._history, prompt, choice.cache_key)
        lookup.catch_up(choice.tokens)
        return lookup

    def _run_network(self, chains: Sequence[DraftBuilder], budget: DraftPolicy) -> float:
        try:
            return self._network.draft(chains, budget) if self._network else 0.0
        except Exception:
            logger.exception("The drafter failed. Speculation goes on with lookup alone.")
            self._network = None
            return 0.0
