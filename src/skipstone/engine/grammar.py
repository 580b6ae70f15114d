"""What the engine asks of a compiled constraint."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, Self

from skipstone.backends.protocol import TokenMask


class ParserUpdate(NamedTuple):
    """The effect of a token: drop the last `backtrack` tokens, itself first, then add `forced`."""

    backtrack: int = 0
    forced: Sequence[int] = ()
    captures: Sequence[tuple[str, bytes]] = ()


class Parser(Protocol):
    """One choice's position in a grammar. It has already consumed the tokens that it forced."""

    done: bool  # Whether the text is complete and nothing can follow it.
    unsettled_bytes: int  # How many of the last bytes a later token could still backtrack over.
    temperature: float | None  # The grammar's own for the next token, if it has named one.

    def open(self) -> ParserUpdate:
        """Force what the grammar begins with. Without this call, masks give it token by token."""

    def held_back_text(self) -> bytes:
        """Text that must come next, and was not forced since a longer token could hold it."""

    def allows(self, token: int) -> bool: ...

    def advance(self, token: int) -> ParserUpdate: ...

    def mask(self) -> TokenMask:
        """The tokens that may come next. It may run on another thread, and releases the GIL."""

    def copy(self) -> Self: ...


class Grammar(NamedTuple):
    start: Callable[[], Parser]
    end_token: int  # Stands for all of the model's end tokens, in masks and in updates.
    healed: bytes  # The end of the prompt, which token healing moved to the grammar's start.
