"""The engine's drafter: lookup, a network if there is one, and the policy between them."""

import logging
import time
from collections.abc import Callable, Sequence

from skipstone.backends.protocol import Backend
from skipstone.cache.store import Span
from skipstone.engine.cost import CostModel
from skipstone.engine.decoding.base import ChoiceState
from skipstone.engine.runner import Batch
from skipstone.speculate.draft import Draft
from skipstone.speculate.lookup import NgramLookup, new_history
from skipstone.speculate.network import NetworkDrafter
from skipstone.speculate.policy import DraftPolicy, chain_guesses

logger = logging.getLogger(__name__)

MAX_DRAFT_TOKENS = 32
# Under a load at which only near-certain guesses are worth a row, a lookup for every choice at
# every step would cost more than it finds. Such guesses come in runs, so a periodic one will do.
_HEAVY_LOAD_PROB, _HEAVY_LOAD_INTERVAL = 0.5, 4


class Speculator:
    def __init__(self, backend: Backend, clock: Callable[[], float] = time.perf_counter) -> None:
        self._history = new_history()
        self._lookups: dict[ChoiceState, NgramLookup] = {}
        self._steps = 0
        self._max_tokens = backend.info.max_draft_tokens or MAX_DRAFT_TOKENS
        self._had_guesses: set[ChoiceState] = set()  # In the last step.
        self._network = backend.drafter and NetworkDrafter(backend.drafter, backend.state, clock)

    def draft(self, decodes: Batch, other_rows: int, cost: CostModel) -> None:
        cost.update()
        policy = DraftPolicy(cost, [span for _, span in decodes], other_rows)
        self._steps += 1
        heavy_load = policy.min_prob > _HEAVY_LOAD_PROB
        if heavy_load and self._steps % _HEAVY_LOAD_INTERVAL and not self._network:
            decodes = [(choice, span) for choice, span in decodes if choice in self._had_guesses]
        drafts = [Draft(c, span, self._lookup(c), self._max_tokens) for c, span in decodes]
        spent_s = self._run_network(drafts, policy)
        found = [(draft, *draft.lookup_guesses(policy.min_prob)) for draft in drafts]
        found = [(d, tokens, probs) for d, tokens, probs in found if tokens or d.guesses]
        self._had_guesses = {draft.choice for draft, _, _ in found}
        if not found:
            return
        guesses = [g for d, _, probs in found for g in (*d.guesses, *chain_guesses(d.prob, probs))]
        # A first cutoff, so that no grammar is asked about guesses that could not get a row.
        _, cutoff = policy.best(guesses, spent_s)
        for draft, tokens, probs in found:
            draft.add_all(tokens, probs, cutoff)
        _, cutoff = policy.best([guess for draft in drafts for guess in draft.guesses], spent_s)
        for draft in drafts:
            if draft.guesses:
                draft.truncate(cutoff)

    def observe(self, spans: Sequence[Span], seconds: float) -> None:
        if self._network:
            self._network.add_target_time(seconds)

    def retire(self, choice: ChoiceState) -> None:
        if choice in self._lookups:
            self._lookup(choice).publish()
            del self._lookups[choice]
        self._had_guesses.discard(choice)
        if self._network:
            self._network.forget(choice)

    def _lookup(self, choice: ChoiceState) -> NgramLookup:
        if (lookup := self._lookups.get(choice)) is None:
            prompt = choice.request.prompt
            lookup = self._lookups[choice] = NgramLookup(self._history, prompt, choice.cache_key)
        lookup.catch_up(choice.tokens)
        return lookup

    def _run_network(self, drafts: Sequence[Draft], policy: DraftPolicy) -> float:
        try:
            return self._network.draft(drafts, policy) if self._network else 0.0
        except Exception:
            logger.exception("The drafter failed. Speculation goes on with lookup alone.")
            self._network = None
            return 0.0
