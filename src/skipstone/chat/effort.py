"""Fits `reasoning_effort` to the levels that a template has."""

from collections.abc import Callable
from functools import cache
from typing import Any

from skipstone.chat.losses import Losses, quoted
from skipstone.chat.template import ChatTemplate
from skipstone.errors import RequestError

_NAME = "reasoning_effort"
_LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def with_known_effort(
    variables: dict[str, Any],
    template: ChatTemplate,
    render: Callable[[dict[str, Any]], str],
    losses: Losses,
) -> dict[str, Any]:
    """The variables, with the nearest level in place of one that the template lacks.

    `render` renders one short question with the variables that it is given.
    """
    if variables.get(_NAME) is None or not template.mentions(_NAME):
        return variables

    def attempt(changed: dict[str, Any]) -> str | None:
        try:
            return render(changed)
        except RequestError:
            return None

    @cache
    def text_at(level: str) -> str | None:
        return attempt(variables | {_NAME: level})

    def is_known(level: str) -> bool:
        text = text_at(level)
        return text is not None and (template.quotes(level) or text != text_at("probe-level"))

    asked = variables[_NAME]
    text = text_at(asked) if isinstance(asked, str) else attempt(variables)
    if text is not None and (asked not in _LEVELS or is_known(asked)):
        return variables
    known = [level for level in _LEVELS if is_known(level)]
    # A template may take any word as its default, which can be far from what was asked. But if
    # that default is none of the levels that it names, it may well be the very one asked for.
    if text is not None and all(text_at(level) != text for level in known):
        return variables

    lacks = f"This model's chat template has no `{_NAME}` of {quoted(str(asked))}"
    if known and (word := str(asked).lower()) in _LEVELS:
        nearest = min(known, key=lambda level: _distance(word, level))
        if text_at(nearest) == text:
            return variables
        losses.add(f"{lacks}, so it got {nearest!r}.")
        return variables | {_NAME: nearest}
    others = {name: value for name, value in variables.items() if name != _NAME}
    if attempt(others) is None:  # The fault is elsewhere.
        return variables
    losses.add(f"{lacks}, so it used its default.")
    return others


def _distance(asked: str, level: str) -> tuple[bool, int, int]:
    """Any reasoning is nearer to another than to none. Of two as near, the higher wins."""
    rank = _LEVELS.index(level)
    return (level == "none" != asked, abs(rank - _LEVELS.index(asked)), -rank)
