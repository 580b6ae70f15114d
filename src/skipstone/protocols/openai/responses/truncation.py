"""`truncation: "auto"`: leave out the oldest messages of a conversation that is too long."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import takewhile

import msgspec

from skipstone.chat.images.parts import image_chars
from skipstone.images.processor import ImageProcessor
from skipstone.protocols.wire import Json

_TOKEN_BYTES = 4  # About.
_USUAL_IMAGE = (1024, 768)


def messages_that_fit(
    messages: Sequence[Json],
    context_tokens: int,
    fits: Callable[[list[int]], bool],
    images: ImageProcessor | None = None,
) -> list[int]:
    """The indices of the messages to keep: as many as `fits` allows, or else the fewest.

    The opening system message and the last user message stay, and results stay with their calls.
    """
    roles = [message["role"] for message in messages]
    opening = len(list(takewhile(lambda role: role in ("system", "developer"), roles)))

    def kept_from(cut: int) -> list[int]:
        # A template may insist that a user speaks first, and a tool loop needs its question.
        asked = [index for index in range(opening, cut + 1) if roles[index] == "user"]
        return sorted({*range(opening), *asked[-1:], *range(cut, len(messages))})

    # Each move of the cut loses the prefix cache, so the cuts are far apart, and at places that
    # later messages do not shift. They are an eighth of the context apart.
    spacing_bytes, since_cut = context_tokens * _TOKEN_BYTES // 8, 0
    cuts, last = [], None
    for index in range(opening, len(messages)):
        if roles[index] != "tool":
            last = index
            if since_cut >= spacing_bytes:
                cuts.append(index)
                since_cut = 0
        since_cut += _content_bytes(messages[index]["content"], images)
        since_cut += len(msgspec.json.encode(messages[index].get("tool_calls", "")))
    if last is None:
        return list(range(len(messages)))
    place = bisect_left(cuts, True, key=lambda cut: fits(kept_from(cut)))
    return kept_from([*cuts, last][place])


def _content_bytes(content: object, images: ImageProcessor | None) -> int:
    """An image counts as a text of as many tokens. Its base64 would make every message a cut."""
    if isinstance(content, list):
        return sum(_content_bytes(part, images) for part in content)
    if image_chars(content) is None:
        return len(msgspec.json.encode(content))
    low = isinstance(content, dict) and content.get("detail") == "low"
    return _TOKEN_BYTES * (images.num_tokens(*_USUAL_IMAGE, low) if images else 1)
