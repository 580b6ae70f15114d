"""The per-sequence state that a back end owns, as the engine sees it."""

from typing import NewType, Protocol

StateId = NewType("StateId", int)


class StateStore(Protocol):
    """Sequences' state: create, reserve, commit, fork, truncate and free."""
