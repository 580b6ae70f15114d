"""The warnings of one history's repair, kept short however long the history is."""

from collections import Counter

_MAX_WARNINGS = 20


class Losses:
    """Each kind of loss is reported once, with the first place where it happened."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._first_places: dict[str, str] = {}

    def add(self, text: str, where: str = "") -> None:
        self._counts[text] += 1
        self._first_places.setdefault(text, where)

    def warnings(self) -> tuple[str, ...]:
        texts = [text + self._place(text) for text in self._counts]
        if (others := len(texts) - _MAX_WARNINGS) > 0:
            texts[_MAX_WARNINGS:] = [f"The messages needed {others} more kinds of repair."]
        return tuple(texts)

    def _place(self, text: str) -> str:
        where, more = self._first_places[text], self._counts[text] - 1
        if not where:
            return ""
        return f" See `{where}` and {more} more." if more else f" See `{where}`."


def quoted(name: str) -> str:
    """A client's word, made safe to print."""
    return repr(name[:40])
