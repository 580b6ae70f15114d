"""One choice's draft for one step, as the drafters add to it."""

from skipstone.cache.store import Span
from skipstone.engine.decoding.base import ChoiceState
from skipstone.speculate.lookup import NgramLookup
from skipstone.speculate.policy import Guess


class Draft:
    def __init__(
        self, choice: ChoiceState, span: Span, lookup: NgramLookup, max_tokens: int
    ) -> None:
        self.choice, self.span, self.lookup = choice, span, lookup
        self._max_tokens = max_tokens
        self.prob = 1.0  # That the whole draft is accepted.
        self.guesses: list[Guess] = []
        self._ends = [0]  # The draft's length after each guess.

    @property
    def tail(self) -> list[int]:
        """What the pass would run after the known tokens."""
        return [*self.choice.forced, *self.choice.draft]

    @property
    def room(self) -> int:
        return min(self.choice.draft_room, self._max_tokens - self._ends[-1])

    def add(self, token: int, prob: float) -> int:
        """Returns how many tokens the draft grew by: none if the choice cannot take this one."""
        self.choice.propose([token])
        grown = len(self.choice.draft) - self._ends[-1]
        if grown:
            self.prob *= prob
            # If the guess is right, the tokens that it forces would have needed rows anyway.
            self.guesses.append(Guess(self.prob, 1 + (grown - 1) * (1 - self.prob)))
            self._ends.append(len(self.choice.draft))
        return grown

    def lookup_guesses(self, min_prob: float) -> tuple[list[int], list[float]]:
        """The tokens that lookup would add, and their probabilities, before any grammar's check."""
        return self.lookup.guess(self.tail, self.room, min_prob / max(self.prob, 1e-9))

    def add_all(self, tokens: list[int], probs: list[float], min_prob: float) -> None:
        """Add what `lookup_guesses` gave, and look again wherever a grammar takes another way."""
        at = 0
        while at < len(tokens) and self.room > 0 and self.prob * probs[at] >= min_prob:
            if grown := self.add(tokens[at], probs[at]):
                run, at = tokens[at : at + grown], at + grown
                if grown > 1 and (run != self.choice.draft[-grown:] or at >= len(tokens)):
                    (tokens, probs), at = self.lookup_guesses(min_prob), 0
                continue
            forbidden, mask = tokens[at], self.choice.next_draw(0).mask
            tokens, probs = self.lookup.guess(self.tail, self.room, min_prob / self.prob, mask)
            if forbidden in tokens[:1]:
                return
            at = 0

    def truncate(self, cutoff: float) -> None:
        kept = sum(guess.prob >= cutoff for guess in self.guesses)
        self.choice.draft = self.choice.draft[: min(self._ends[kept], self._max_tokens)]
