"""Which tokens a choice may take next: through its reasoning, to a trigger, and in its grammar.

The state depends on the tokens that it was given and on nothing else, so batches, drafts and
preemption cannot change it. Markers are matched as text, since a model may tokenize them any way.
"""

import copy
from enum import Enum, auto
from typing import Self

from skipstone.backends.protocol import TokenMask
from skipstone.engine.grammar import Grammar, Parser, ParserUpdate
from skipstone.engine.masks import allow_tokens, ban_tokens, is_allowed
from skipstone.engine.request import RequestState

_NO_UPDATE = ParserUpdate()


class _Phase(Enum):
    OPENING = auto()  # The reply may yet begin with reasoning.
    REASONING = auto()
    AWAITING_TRIGGER = auto()
    PARSING = auto()
    FREE = auto()


class ConstraintState:
    def __init__(self, request: RequestState) -> None:
        constraint = request.params.constraint
        self._grammar: Grammar | None = request.grammar
        self._trigger = (constraint.trigger or "").encode() if constraint else b""
        thinking = request.markers.thinking
        # With neither a grammar nor a budget, nothing depends on where the reasoning ends.
        self._thinking = (
            thinking if self._grammar or (thinking and thinking.budget is not None) else None
        )
        self._tokenizer, self._continuations = request.tokenizer, request.continuations
        self._vocab_size, self._eos_ids = request.vocab_size, request.eos_token_ids
        # Whether the whole answer must match the grammar.
        self._required = self._grammar is not None and not self._trigger
        self._phase = _Phase.FREE
        self._parser: Parser | None = None
        self._tail = b""  # The end of the text, as far as it may begin the awaited marker.
        self._reasoning_tokens = 0
        self._opening_tokens: list[int] = []  # Those that open reasoning, in spite of the grammar.

    @property
    def parsing(self) -> bool:
        return self._phase is _Phase.PARSING

    @property
    def done(self) -> bool:
        """Whether the reply is complete with the tokens forced so far."""
        return self._parser is not None and self.parsing and self._parser.done

    @property
    def unsettled_bytes(self) -> int:
        return self._parser.unsettled_bytes if self._parser else 0

    @property
    def temperature(self) -> float | None:
        return self._parser.temperature if self._parser else None

    def copy(self) -> Self:
        other = copy.copy(self)
        other._parser = self._parser and self._parser.copy()
        return other

    def open(self) -> ParserUpdate:
        """Call this once, before the first token."""
        if self._thinking is None:
            return self._start_answer()
        if self._thinking.opened:
            return self._scan_reasoning(b"", b"")
        if forced := self._thinking.forced_opening:
            return _prepend(0, list(forced), self._scan_reasoning(b"", b""))
        self._phase = _Phase.OPENING
        if self._grammar and self._required:
            self._parser = self._grammar.start()
            self._opening_tokens = self._marker_tokens(self._thinking.opening)
        return _NO_UPDATE

    def held_back_tokens(self) -> list[int]:
        """The usual tokens of the text that the grammar held back, if it held any."""
        held_back = self._parser.held_back_text() if self._parser and self.parsing else b""
        return self._continuations.encode(held_back) if held_back else []

    def allows(self, token: int) -> bool:
        if self._grammar is None or self._parser is None:
            return not (self._required and token in self._eos_ids)
        opens_reasoning = self._opening_tokens[:1] == [token]
        return opens_reasoning or self._parser.allows(self._grammar_token(token))

    def mask(self) -> TokenMask | None:
        """The tokens that may come next, or None for all. It may run on another thread."""
        if self._grammar is None or self._parser is None:
            # A reply that ended in its reasoning would finish without its answer.
            return ban_tokens(None, self._vocab_size, self._eos_ids) if self._required else None
        mask, more = self._parser.mask(), self._opening_tokens[:1]
        if other_ends := self._eos_ids - {self._grammar.end_token}:
            if is_allowed(mask, self._grammar.end_token):
                more += other_ends
            elif any(is_allowed(mask, token) for token in other_ends):
                # The grammar reads one that is not flagged as special as ordinary text.
                mask = ban_tokens(mask, self._vocab_size, other_ends)
        return allow_tokens(mask, more) if more else mask

    def advance(self, token: int) -> ParserUpdate:
        if self._parser is not None:
            opening, self._opening_tokens = self._opening_tokens, []
            if opening[:1] == [token] and not self._parser.allows(token):
                self._parser = None
                return _prepend(0, opening[1:], self._scan_reasoning(b"", b""))
            self._phase = _Phase.PARSING
            return self._parse(self._parser, token)
        if self._phase is _Phase.FREE:
            return _NO_UPDATE
        piece = self._tokenizer.token_bytes(token)
        if self._phase is _Phase.OPENING:
            return self._scan_opening(piece)
        if self._phase is _Phase.REASONING:
            self._reasoning_tokens += 1
            return self._scan_reasoning(self._tail + piece, piece)
        return self._scan_trigger(self._tail + piece, piece)

    def _scan_opening(self, piece: bytes) -> ParserUpdate:
        assert self._thinking is not None
        opening = self._thinking.opening.encode()
        self._tail += piece
        text = self._tail.lstrip()  # Reasoning opens a reply or does not happen.
        if text.startswith(opening):
            return self._scan_reasoning(text.removeprefix(opening), piece)
        if opening.startswith(text):
            return _NO_UPDATE
        text = self._tail
        self._start_answer()
        return self._scan_trigger(text, piece) if self._grammar else _NO_UPDATE

    def _scan_reasoning(self, text: bytes, piece: bytes) -> ParserUpdate:
        assert self._thinking is not None
        self._phase = _Phase.REASONING
        closing, budget = self._thinking.closing.encode(), self._thinking.budget
        endings, header = self._thinking.endings, self._thinking.answer_header
        if closing in text:
            rest = text.partition(closing)[2]
            if header:  # It takes the place of whatever the token has after the marker.
                kept = self._continuations.encode(piece[: -len(rest)]) if rest else []
                return _prepend(int(bool(rest)), [*kept, *header], self._start_answer())
            if self._required:
                return self._start_grammar(piece, len(rest))
            self._start_answer()
            return self._scan_trigger(rest, piece) if self._grammar else _NO_UPDATE
        if piece and piece == self._thinking.call_opening.encode():
            if self._required:  # The grammar starts with that token, so close the reasoning first.
                return _prepend(1, list(endings[0]), self._start_answer())
            self._start_answer()
            return self._scan_trigger(piece, piece) if self._grammar else _NO_UPDATE
        self._tail = _partial_match(closing, text)
        if budget is None or self._reasoning_tokens < budget:
            return _NO_UPDATE
        return _prepend(0, [*endings[len(self._tail)], *header], self._start_answer())

    def _start_answer(self) -> ParserUpdate:
        self._tail = b""
        if self._required:
            return self._start_grammar(b"", 0)
        self._phase = _Phase.AWAITING_TRIGGER if self._grammar else _Phase.FREE
        return _NO_UPDATE

    def _scan_trigger(self, text: bytes, piece: bytes) -> ParserUpdate:
        if self._trigger in text:
            return self._start_grammar(piece, len(text.partition(self._trigger)[2]))
        self._tail = _partial_match(self._trigger, text)
        return _NO_UPDATE

    def _start_grammar(self, piece: bytes, overshoot: int) -> ParserUpdate:
        """The latest token, `piece`, went `overshoot` bytes past the marker."""
        assert self._grammar is not None
        self._phase, self._parser = _Phase.PARSING, self._grammar.start()
        update = self._parser.open()
        self._rearm_trigger_if_done()
        if not overshoot:
            return update
        # The grammar did not check those bytes, so the token is replaced by its first part.
        return _prepend(1, self._continuations.encode(piece[:-overshoot]), update)

    def _parse(self, parser: Parser, token: int) -> ParserUpdate:
        update = parser.advance(self._grammar_token(token))
        if token in self._eos_ids and (update.forced or not parser.done):
            # It ended one rule and not the grammar, so the model must not see it.
            update = update._replace(backtrack=max(1, update.backtrack))
        self._rearm_trigger_if_done()
        return update

    def _rearm_trigger_if_done(self) -> None:
        if self._trigger and self.done:
            self._phase, self._parser, self._tail = _Phase.AWAITING_TRIGGER, None, b""

    def _grammar_token(self, token: int) -> int:
        return self._grammar.end_token if self._grammar and token in self._eos_ids else token

    def _marker_tokens(self, marker: str) -> list[int]:
        """A marker is text, a special token, or such a token and then text."""
        for id_, text in self._tokenizer.special_tokens.items():
            if marker.startswith(text):
                return [id_, *self._continuations.encode(marker.removeprefix(text).encode())]
        return self._continuations.encode(marker.encode())


def _prepend(backtrack: int, forced: list[int], update: ParserUpdate) -> ParserUpdate:
    """`update`, which does not backtrack, preceded by another."""
    return ParserUpdate(backtrack, [*forced, *update.forced], update.captures)


def _partial_match(marker: bytes, text: bytes) -> bytes:
    """The longest end of `text` with which `marker` begins."""
    sizes = range(min(len(marker) - 1, len(text)), -1, -1)
    return next(marker[:size] for size in sizes if text.endswith(marker[:size]))
