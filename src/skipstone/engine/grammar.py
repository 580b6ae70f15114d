"""What the engine asks of a compiled constraint."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, Self

from skipstone.backends.protocol import TokenMask


class ParserUpdate(NamedTuple):
    """What follows from a token: drop `backtrack` tokens, itself first, then add `forced`."""

    backtrack: int = 0
    forced: Sequence[int] = ()
    captures: Sequence[tuple[str, bytes]] = ()


class Parser(Protocol):
    """One reply's place in a grammar. It has always read the tokens that it forced."""

    @property
    def done(self) -> bool:
        """Whether the text is complete and nothing can follow it."""

    @property
    def unsettled_bytes(self) -> int:
        """How many of the last bytes a later token could still take back."""

    @property
    def temperature(self) -> float | None:
        """The grammar's own temperature for the next token, if it has named one."""

    def open(self) -> ParserUpdate:
        """Force what the grammar begins with. Without this call, masks give it token by token."""

    def held_back_text(self) -> bytes:
        """Text that must come next, and was not forced since a longer token could hold it."""

    def allows(self, token: int) -> bool: ...

    def advance(self, token: int) -> ParserUpdate: ...

    def mask(self) -> TokenMask:
        """The tokens that may come next. It may run on another thread, and releases the GIL."""

    def copy(self) -> Self: ...


class Grammar(Protocol):
    @property
    def end_token(self) -> int:
        """The one token that stands for all of the model's end tokens, in masks and in moves."""

    @property
    def healed(self) -> bytes:
        """The end of the prompt, which the grammar took over and begins with."""

    def start(self) -> Parser: ...
