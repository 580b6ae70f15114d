"""The reasoning and tool-call markers of a reply, in the form that the engine takes."""

from skipstone.chat.formats import ReasoningFormat
from skipstone.chat.parser import ReplyFormat
from skipstone.errors import RequestError
from skipstone.text.tokenizer import Tokenizer
from skipstone.types import ReasoningMarkers, ReplyMarkers


def check_budget(budget: object) -> int | None:
    """The limit on reasoning tokens, or None for no limit."""
    if budget is not None and (type(budget) is not int or budget < -1):
        raise RequestError(
            "`thinking_token_budget` must be a count of tokens, or -1 for no limit.",
            "thinking_token_budget",
        )
    return None if budget == -1 else budget


def reply_markers(
    reply_format: ReplyFormat, budget: int | None, tokenizer: Tokenizer
) -> ReplyMarkers | None:
    markers = [*(reply_format.reasoning or ())]
    if reply_format.call_format:
        markers += [reply_format.call_format.opening, *reply_format.call_format.markers]
    if not markers:
        return None
    spelt = "\0".join(markers)
    shown = frozenset(id_ for id_, text in tokenizer.special_tokens.items() if text in spelt)
    if reply_format.reasoning is None:
        return ReplyMarkers(shown_ids=shown)
    thinking = ReasoningMarkers(
        opening=reply_format.reasoning.opening,
        closing=reply_format.reasoning.closing,
        opened=reply_format.starts_in_reasoning,
        budget=budget,
        endings=() if budget is None else _endings(reply_format.reasoning, tokenizer),
    )
    return ReplyMarkers(shown_ids=shown, thinking=thinking)


def _endings(markers: ReasoningFormat, tokenizer: Tokenizer) -> tuple[tuple[int, ...], ...]:
    closing = markers.closing
    if not (whole := _spelling(closing, tokenizer)):
        raise RequestError(
            f"This model's tokenizer cannot write {closing}, so its reasoning cannot be ended. "
            "Leave `thinking_token_budget` out.",
            "thinking_token_budget",
        )
    if len(whole) == 1:  # The model knows that token, and might not know its letters.
        return (whole,) * len(closing)
    return tuple(_spelling(closing[begun:], tokenizer) or whole for begun in range(len(closing)))


def _spelling(text: str, tokenizer: Tokenizer) -> tuple[int, ...]:
    """Tokens that add exactly `text`. The newline takes the space that SentencePiece adds."""
    ids = tokenizer.encode(f"\n{text}", add_special_tokens=False)
    tails = (tuple(ids[start:]) for start in range(len(ids)))
    return next((t for t in tails if b"".join(map(tokenizer.token_bytes, t)) == text.encode()), ())
