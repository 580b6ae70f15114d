"""Stop strings in a text that arrives in pieces."""

from collections.abc import Sequence


class StopMatcher:
    """Passes text on as soon as it cannot be part of a stop string.

    The match that ends first wins, and then the longest, so the way that the text is cut into
    pieces changes nothing.
    """

    def __init__(self, stops: Sequence[str], *, include_stop: bool = False) -> None:
        self._stops = stops
        self._include_stop = include_stop
        self._held = ""

    def push(self, piece: str, *, armed: bool = True) -> tuple[str, str | None]:
        """The text now safe to show, and the stop string that ends it, if one does.

        Without `armed`, as before `min_tokens`, matches that end in this piece are ordinary text.
        """
        if not self._stops:
            return piece, None
        text = self._held + piece
        matches = [
            (at + len(stop), at, stop)
            for stop in (self._stops if armed else ())
            if (at := text.find(stop, max(0, len(self._held) - len(stop) + 1))) >= 0
        ]
        if matches:
            end, start, stop = min(matches)
            self._held = ""
            return text[: end if self._include_stop else start], stop
        safe = next((at for at in range(len(text)) if self._begins_stop(text[at:])), len(text))
        self._held = text[safe:]
        return text[:safe], None

    def flush(self) -> str:
        """End the text, and give up what was held back."""
        held, self._held = self._held, ""
        return held

    def _begins_stop(self, tail: str) -> bool:
        return any(len(tail) < len(stop) and stop.startswith(tail) for stop in self._stops)
