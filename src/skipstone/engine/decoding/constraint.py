"""Which tokens a reply may take next: through its reasoning, to a trigger, and into its grammar.

A course depends on the tokens that it was given and on nothing else, so batches, drafts and
preemption cannot change it. Markers are matched as text, since a model may spell them any way.
"""

import copy
from enum import Enum, auto
from typing import Self

from skipstone.backends.protocol import TokenMask
from skipstone.engine.continuation import ContinuationTokenizer
from skipstone.engine.grammar import Grammar, Parser, ParserUpdate
from skipstone.engine.masks import allow_tokens, ban_tokens, is_allowed
from skipstone.text.tokenizer import Tokenizer
from skipstone.types import Thinking

_NOTHING = ParserUpdate()


class _Phase(Enum):
    OPENING = auto()  # The reply may yet begin with reasoning.
    THINKING = auto()
    WATCHING = auto()  # For the trigger.
    PARSING = auto()
    FREE = auto()


class ConstraintState:
    def __init__(
        self,
        *,
        grammar: Grammar | None,
        trigger: str | None,
        thinking: Thinking | None,
        tokenizer: Tokenizer,
        speller: ContinuationTokenizer,
        vocab_size: int,
        eos_token_ids: frozenset[int],
    ) -> None:
        self._grammar = grammar
        self._trigger = (trigger or "").encode()
        self._thinking = thinking
        self._tokenizer = tokenizer
        self._speller = speller
        self._vocab_size = vocab_size
        self._eos_ids = frozenset(token for token in eos_token_ids if token < vocab_size)
        self._binding = grammar is not None and not trigger  # The answer must be the grammar's.
        self._phase = _Phase.FREE
        self._parser: Parser | None = None
        self._tail = b""  # The latest text, as far as it may begin the marker that is awaited.
        self._spent = 0  # Tokens of reasoning.
        self._opener: list[int] = []  # Tokens that open reasoning where a grammar would apply.

    @property
    def parsing(self) -> bool:
        return self._phase is _Phase.PARSING

    @property
    def done(self) -> bool:
        """Whether the reply is complete with the tokens forced so far."""
        return self._parser is not None and self.parsing and self._parser.done

    @property
    def unsettled(self) -> int:
        """How many of the last bytes a later token could still take back."""
        return self._parser.unsettled if self._parser else 0

    @property
    def temperature(self) -> float | None:
        return self._parser.temperature if self._parser else None

    def copy(self) -> Self:
        """One that can look ahead without moving this one."""
        twin = copy.copy(self)
        twin._parser = self._parser and self._parser.copy()
        return twin

    def open(self) -> ParserUpdate:
        """Call this once, before the first token."""
        if self._thinking is None:
            return self._answer()
        if self._thinking.opened:
            return self._think(b"", b"")
        self._phase = _Phase.OPENING
        if self._grammar and self._binding:
            self._parser = self._grammar.start()
            self._opener = self._marker_tokens(self._thinking.opening)
        return _NOTHING

    def likely(self) -> list[int]:
        """The usual tokens of the text that the grammar held back, if it held any."""
        pending = self._parser.pending() if self._parser and self.parsing else b""
        return self._speller.spell(pending) if pending else []

    def allows(self, token: int) -> bool:
        if self._grammar is None or self._parser is None:
            return not (self._binding and token in self._eos_ids)
        return self._opener[:1] == [token] or self._parser.allows(self._as_parsed(token))

    def mask(self) -> TokenMask | None:
        """The tokens that may come next, or None for all. It may run on another thread."""
        if self._grammar is None or self._parser is None:
            # A reply that ended in its reasoning would finish without its answer.
            return ban_tokens(None, self._vocab_size, self._eos_ids) if self._binding else None
        mask, more = self._parser.mask(), self._opener[:1]
        if len(self._eos_ids) > 1 and is_allowed(mask, self._grammar.end_token):
            more += self._eos_ids
        return allow_tokens(mask, more) if more else mask

    def advance(self, token: int) -> ParserUpdate:
        if self._parser is not None:
            opener, self._opener = self._opener, []
            if opener[:1] == [token] and not self._parser.allows(token):
                self._parser = None
                return _after(0, opener[1:], self._think(b"", b""))
            self._phase = _Phase.PARSING
            return self._parse(self._parser, token)
        if self._phase is _Phase.FREE:
            return _NOTHING
        piece = self._tokenizer.token_bytes(token)
        if self._phase is _Phase.OPENING:
            return self._begin(piece)
        if self._phase is _Phase.THINKING:
            self._spent += 1
            return self._think(self._tail + piece, piece)
        return self._watch(self._tail + piece, piece)

    def _begin(self, piece: bytes) -> ParserUpdate:
        assert self._thinking is not None
        opening = self._thinking.opening.encode()
        self._tail += piece
        text = self._tail.lstrip()  # Reasoning opens a reply or does not happen.
        if text.startswith(opening):
            return self._think(text.removeprefix(opening), piece)
        if opening.startswith(text):
            return _NOTHING
        text = self._tail
        self._answer()
        return self._watch(text, piece) if self._grammar else _NOTHING

    def _think(self, text: bytes, piece: bytes) -> ParserUpdate:
        assert self._thinking is not None
        self._phase = _Phase.THINKING
        closing, budget = self._thinking.closing.encode(), self._thinking.budget
        if closing in text:
            rest = text.partition(closing)[2]
            if self._binding:
                return self._arm(piece, len(rest))
            self._answer()
            return self._watch(rest, piece) if self._grammar else _NOTHING
        self._tail = _beginning(closing, text)
        if budget is None or self._spent < budget:
            return _NOTHING
        return _after(0, list(self._thinking.endings[len(self._tail)]), self._answer())

    def _answer(self) -> ParserUpdate:
        self._tail = b""
        if self._binding:
            return self._arm(b"", 0)
        self._phase = _Phase.WATCHING if self._grammar else _Phase.FREE
        return _NOTHING

    def _watch(self, text: bytes, piece: bytes) -> ParserUpdate:
        if self._trigger in text:
            return self._arm(piece, len(text.partition(self._trigger)[2]))
        self._tail = _beginning(self._trigger, text)
        return _NOTHING

    def _arm(self, piece: bytes, beyond: int) -> ParserUpdate:
        """Start the grammar. The latest token, `piece`, went `beyond` bytes past the marker."""
        assert self._grammar is not None
        self._phase, self._parser = _Phase.PARSING, self._grammar.start()
        move = self._parser.open()
        self._disarm_if_done()
        # The grammar had no say in those bytes, so the token gives way to its first part.
        return _after(1, self._speller.spell(piece[:-beyond]), move) if beyond else move

    def _parse(self, parser: Parser, token: int) -> ParserUpdate:
        move = parser.advance(self._as_parsed(token))
        if token in self._eos_ids and (move.forced or not parser.done):
            # It ended one rule and not the grammar, so the model must not see it.
            move = move._replace(backtrack=max(1, move.backtrack))
        self._disarm_if_done()
        return move

    def _disarm_if_done(self) -> None:
        if self._trigger and self.done:
            self._phase, self._parser, self._tail = _Phase.WATCHING, None, b""

    def _as_parsed(self, token: int) -> int:
        return self._grammar.end_token if self._grammar and token in self._eos_ids else token

    def _marker_tokens(self, marker: str) -> list[int]:
        special = [id_ for id_, text in self._tokenizer.special_tokens.items() if text == marker]
        return special[:1] or self._speller.spell(marker.encode())


def _after(backtrack: int, forced: list[int], move: ParserUpdate) -> ParserUpdate:
    """`move`, which takes nothing back, preceded by another."""
    return ParserUpdate(backtrack, [*forced, *move.forced], move.captures)


def _beginning(marker: bytes, text: bytes) -> bytes:
    """The longest end of `text` with which `marker` begins."""
    sizes = range(min(len(marker) - 1, len(text)), -1, -1)
    return next(marker[:size] for size in sizes if text.endswith(marker[:size]))
