"""The reasoning and tool-call markers of a reply, in the form that the engine takes."""

from skipstone.chat.ends import TurnEnds
from skipstone.chat.formats import ANALYSIS, ReasoningFormat, harmony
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
    reply_format: ReplyFormat,
    budget: int | None,
    tokenizer: Tokenizer,
    ends: TurnEnds,
    *,
    switched_off: bool,
) -> ReplyMarkers:
    """If reasoning is `switched_off`, a constraint need not leave room for it."""
    markers = [*(reply_format.reasoning or ()), *harmony.MARKERS * reply_format.is_harmony]
    if reply_format.call_format:
        markers += [reply_format.call_format.opening, *reply_format.call_format.markers]
    spelt = "\0".join(markers)
    shown = frozenset(id_ for id_, text in tokenizer.special_tokens.items() if text in spelt)
    if reply_format.is_harmony:
        thinking = _analysis(reply_format, budget, tokenizer)
    elif switched_off and budget is None and not reply_format.starts_in_reasoning:
        thinking = None
    else:
        thinking = _thinking(reply_format, budget, tokenizer)
    return ReplyMarkers(
        shown_ids=shown,
        thinking=thinking,
        end_ids=ends.ids,
        end_text=ends.text,
        inner_ids=ends.inner_ids,
    )


def _thinking(
    reply_format: ReplyFormat, budget: int | None, tokenizer: Tokenizer
) -> ReasoningMarkers | None:
    markers, call_format = reply_format.reasoning, reply_format.call_format
    if markers is None:
        return None
    call_opening = call_format.opening if call_format and call_format.ends_reasoning else ""
    return ReasoningMarkers(
        opening=markers.opening,
        closing=markers.closing,
        opened=reply_format.starts_in_reasoning,
        budget=budget,
        endings=_endings(markers, tokenizer) if budget is not None or call_opening else (),
        call_opening=call_opening,
    )


def _analysis(
    reply_format: ReplyFormat, budget: int | None, tokenizer: Tokenizer
) -> ReasoningMarkers | None:
    """A constraint or a budget holds a reply to one message of analysis, and then its answer."""
    has_tools = reply_format.call_format is not None
    if reply_format.starts_in_answer or (has_tools and budget is None):
        return None  # The grammar for tools covers every message by itself.
    return ReasoningMarkers(
        opening=ANALYSIS.opening,
        closing=ANALYSIS.closing,
        budget=budget,
        endings=() if budget is None else _endings(ANALYSIS, tokenizer),
        forced_opening=_spelling(ANALYSIS.opening, tokenizer),
        answer_header=_spelling(
            harmony.NEXT_MESSAGE + ("" if has_tools else harmony.FINAL), tokenizer
        ),
    )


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
