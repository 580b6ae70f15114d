"""A step of plain decoding in one call to the core."""

from collections.abc import Callable, Sequence
from time import perf_counter

import skipstone._core as _core
from skipstone.backends.cpu.mapped import MappedFiles
from skipstone.backends.protocol import Draw
from skipstone.cache.store import Span, StateId

# No check can save a pass whose file is cut short as it runs, so one between passes that follow
# each other this closely would protect next to nothing, for a tenth of Python's time.
_IDLE_S = 0.002


class NativeDecoder:
    def __init__(
        self, core: _core.Decoder, pages: Callable[[StateId], list[int]], files: MappedFiles
    ) -> None:
        self._core = core
        self._pages = pages
        self._files = files
        self._ended_at = 0.0

    def decode(self, spans: Sequence[Span], draws: Sequence[Draw]) -> list[int]:
        if perf_counter() - self._ended_at > _IDLE_S:
            self._files.check()
        listed = []
        for span in spans:
            listed.append((span.tokens, span.start, self._pages(span.state)))
        tokens = self._core.run(listed, draws)
        self._ended_at = perf_counter()
        return tokens
