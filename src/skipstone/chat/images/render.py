"""Renders a conversation whose texts have image tags, as the model's own processor would."""

import math
import re
from collections.abc import Callable, Collection
from functools import cached_property, partial
from typing import NamedTuple, Protocol

from skipstone.chat.history import Message
from skipstone.chat.images.tags import ImageTags
from skipstone.chat.losses import Losses
from skipstone.chat.rules import ASSISTANT, LEADING_TO, RESULT, SYSTEM, USER, probe_conversation
from skipstone.errors import RequestError
from skipstone.images.placement import with_image_texts
from skipstone.images.reader import ImageReader, OpenedImage
from skipstone.images.sources import ImageSource
from skipstone.text.tokenizer import Tokenizer

Convert = Callable[[list[Message]], list[Message]]


class Render(Protocol):
    def __call__(self, turns: list[Message], *, convert: Convert | None = None) -> str: ...


class ExpandedPrompt(NamedTuple):
    text: str
    # In the prompt's order, each with its tokens and those that the template puts around them.
    images: list[tuple[OpenedImage, list[int]]]


class ImageRules:
    """What one template does with images, probed on first use."""

    def __init__(self, marker: str, render: Render) -> None:
        self.marker = marker
        self._render = render

    @cached_property
    def roles(self) -> frozenset[str]:
        """Those in whose messages the template writes an image where its part is."""
        return frozenset(role for role in (USER, ASSISTANT, RESULT, SYSTEM) if self._written(role))

    @cached_property
    def spelling(self) -> str:
        """The marker, with any tokens that the template puts around it."""
        return self._written(USER) or self.marker

    def _written(self, role: str) -> str | None:
        tags = ImageTags()
        kinds = LEADING_TO.get(role, (SYSTEM, USER))
        turns, _ = probe_conversation(kinds)
        turns[kinds.index(role)]["content"] = f"probe-a{tags.add(ImageSource('', ''))}probe-b"
        try:
            text = self._render(turns, convert=partial(_with_parts, tags, (role,)))
        except RequestError:
            return None
        found = re.search(r"probe-a(.*)probe-b", text, re.DOTALL)
        return found[1] if found and found[1].count(self.marker) == 1 else None


def without_oldest_images(
    turns: list[Message], tags: ImageTags, limit: int, losses: Losses
) -> list[Message]:
    """A history only grows, so one with more than `limit` images would be refused for good.

    Those of system messages stay, as do those since the model's last reply. If they alone are too
    many, nothing changes, and reading them will say so.
    """
    replies = [at for at, turn in enumerate(turns[:-1]) if turn["role"] == "assistant"]
    answered = [
        index
        for turn in turns[: replies[-1] + 1 if replies else 0]
        if turn["role"] not in ("system", "developer")
        for index in tags.indices(turn["content"])
    ]
    if not 0 < (excess := len(tags.sources) - limit) <= len(answered):
        return turns
    # Each image that goes loses the prefix cache from there on, so many go at once.
    step = max(1, limit // 4)
    oldest = answered[: math.ceil(excess / step) * step]
    for index in oldest:
        losses.add(
            f"A request may have {limit:,} images (--limit-mm-per-prompt), so a placeholder stands "
            "for each of the oldest.",
            tags.sources[index].where,
        )
    tags.omitted.update(oldest)
    return [turn | {"content": tags.with_placeholders(turn["content"])} for turn in turns]


def render_with_images(
    render: Render,
    turns: list[Message],
    tags: ImageTags,
    rules: ImageRules,
    reader: ImageReader,
    tokenizer: Tokenizer,
    losses: Losses,
) -> ExpandedPrompt:
    """Where the template has no place for an image, its usual spelling goes into the text."""
    # Markers are all alike, so only the tags show which image a template puts where.
    tagged = render(turns)
    order = tags.indices(tagged)
    for index in sorted(set(range(len(tags.sources))) - tags.omitted - set(order)):
        losses.add(
            "This model's chat template leaves out the text around an image, and so the image.",
            tags.sources[index].where,
        )
    shown = sorted(set(order))
    opened = dict(zip(shown, reader.open([tags.sources[index] for index in shown]), strict=True))
    try:
        text = render(turns, convert=partial(_with_parts, tags, rules.roles))
    except RequestError:
        text = ""
    pieces = tags.replace(text, rules.spelling).split(rules.marker)
    if not text or len(pieces) != len(order) + 1:
        pieces = tags.replace(tagged, rules.spelling).split(rules.marker)
    if len(pieces) != len(order) + 1:
        raise RequestError(
            "This model's chat template writes an image's marker where the messages have no image. "
            "Serve the model with its own template.",
            "messages",
        )
    images = [opened[index] for index in order]
    encode = partial(tokenizer.encode, add_special_tokens=False)
    framed = [(each, encode(rules.spelling.replace(rules.marker, each.text))) for each in images]
    return ExpandedPrompt(with_image_texts(pieces, images), framed)


def _with_parts(tags: ImageTags, roles: Collection[str], turns: list[Message]) -> list[Message]:
    return [
        turn | {"content": tags.as_parts(turn["content"])}
        if turn["role"] in roles and tags.indices(turn["content"])
        else turn
        for turn in turns
    ]
