"""One reply's draft for one step, as the drafters add to it."""

from skipstone.cache.store import Span
from skipstone.engine.decoding.base import ChoiceState
from skipstone.speculate.lookup import NgramLookup
from skipstone.speculate.policy import Guess

LONGEST = 32


class DraftBuilder:
    def __init__(
        self, choice: ChoiceState, span: Span, lookup: NgramLookup, longest: int = LONGEST
    ) -> None:
        self.choice, self.span, self.lookup = choice, span, lookup
        self._longest = longest
        self.chance = 1.0  # That all of the draft is right.
        self.bids: list[Guess] = []
        self._ends = [0]  # The draft's length after each bid.

    @property
    def tail(self) -> list[int]:
        """What the pass would run after the known tokens."""
        return [*self.choice.forced, *self.choice.draft]

    @property
    def room(self) -> int:
        return min(self.choice.draft_room, self._longest - self._ends[-1])

    def add(self, token: int, chance: float) -> int:
        """Gives how many tokens the draft grew by: none if the reply cannot take this one."""
        self.choice.propose([token])
        grown = len(self.choice.draft) - self._ends[-1]
        if grown:
            self.chance *= chance
            # If the guess is right, the tokens that it forces would have needed rows anyway.
            self.bids.append(Guess(self.chance, 1 + (grown - 1) * (1 - self.chance)))
            self._ends.append(len(self.choice.draft))
        return grown

    def look_up(self, floor: float) -> tuple[list[int], list[float]]:
        """What lookup would add, before any grammar has had its say."""
        return self.lookup.guess(self.tail, self.room, floor / max(self.chance, 1e-9))

    def add_all(self, tokens: list[int], chances: list[float], floor: float) -> None:
        """Add what `look_up` gave, and look again wherever a grammar takes another way."""
        at = 0
        while at < len(tokens) and self.room > 0 and self.chance * chances[at] >= floor:
            if grown := self.add(tokens[at], chances[at]):
                run, at = tokens[at : at + grown], at + grown
                if grown > 1 and (run != self.choice.draft[-grown:] or at >= len(tokens)):
                    (tokens, chances), at = self.look_up(floor), 0
                continue
            refused, mask = tokens[at], self.choice.next_draw(0).mask
            tokens, chances = self.lookup.guess(self.tail, self.room, floor / self.chance, mask)
            if refused in tokens[:1]:
                return
            at = 0

    def keep(self, least_gain: float) -> None:
        kept = sum(bid.gain >= least_gain for bid in self.bids)
        self.choice.draft = self.choice.draft[: min(self._ends[kept], self._longest)]
