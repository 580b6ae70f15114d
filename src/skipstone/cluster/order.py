"""A request on its way to a replica."""

from dataclasses import dataclass, replace
from typing import Self

from skipstone.loaded import LoadedModel
from skipstone.types import Request


@dataclass(eq=False)
class Order:
    """Plain data. It has its seed, so any replica gives it the same reply."""

    request: Request  # Checked, and without its compiled constraint.
    healed: bytes  # The end of the prompt that the constraint took over.
    ended: bool = False  # The server sets it, and the router reads it to count each replica's load.

    @classmethod
    def of(cls, request: Request) -> Self:
        return cls(
            replace(request, grammar=None), request.grammar.healed if request.grammar else b""
        )

    def compiled(self, model: LoadedModel) -> Request:
        """The request as it was. It compiles the constraint again, so keep it off an event loop."""
        request = self.request
        if request.params.constraint is None:
            return request
        from skipstone.grammar.source import source_of

        source = source_of(request.params.constraint)
        grammar = model.compiler.compile(source, self.healed.decode(), request.cache_salt)
        return replace(request, grammar=grammar)
