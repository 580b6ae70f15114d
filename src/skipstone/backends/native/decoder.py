"""A step of plain decoding in one call to the core."""

from collections.abc import Callable, Sequence

import skipstone._core as _core
from skipstone.backends.native.mapped import MappedFiles
from skipstone.backends.protocol import Draw, Span
from skipstone.backends.state import StateId


class NativeDecoder:
    def __init__(
        self, core: _core.Decoder, pages: Callable[[StateId], list[int]], files: MappedFiles
    ) -> None:
        self._core = core
        self._pages = pages
        self._files = files

    def decode(self, spans: Sequence[Span], draws: Sequence[Draw]) -> list[int]:
        self._files.check()
        return self._core.run([(s.tokens, s.start, self._pages(s.state)) for s in spans], draws)
