"""What the engine must know of a reply's markers."""

from skipstone.chat.formats import ReasoningFormat
from skipstone.chat.parser import ReplyShape
from skipstone.errors import RequestError
from skipstone.text.tokenizer import Tokenizer
from skipstone.types import Markup, Thinking


def check_budget(budget: object) -> int | None:
    """The limit on reasoning tokens, or None for no limit."""
    if budget is not None and (type(budget) is not int or budget < -1):
        raise RequestError(
            "`thinking_token_budget` must be a count of tokens, or -1 for no limit.",
            "thinking_token_budget",
        )
    return None if budget == -1 else budget


def markup_for(shape: ReplyShape, budget: int | None, tokenizer: Tokenizer) -> Markup | None:
    markers = [*(shape.reasoning or ())]
    if shape.calls:
        markers += [shape.calls.opening, *shape.calls.markers]
    if not markers:
        return None
    spelt = "\0".join(markers)
    shown = frozenset(id_ for id_, text in tokenizer.special_tokens.items() if text in spelt)
    if shape.reasoning is None:
        return Markup(shown_ids=shown)
    thinking = Thinking(
        opening=shape.reasoning.opening,
        closing=shape.reasoning.closing,
        opened=shape.opened,
        budget=budget,
        endings=() if budget is None else _endings(shape.reasoning, tokenizer),
    )
    return Markup(shown_ids=shown, thinking=thinking)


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
