"""Where guesses join a planned pass.

Each guess costs a row, and saves a pass if it is what the model samples anyway. So a drafter
changes speed, and never a token.
"""

import logging
from collections.abc import Sequence
from typing import Protocol

from skipstone.cache.store import Span, StateStore
from skipstone.engine.decoding.guided import GuidedChoice
from skipstone.engine.request import ChoiceState

logger = logging.getLogger(__name__)


class Drafter(Protocol):
    def draft(self, replies: Sequence[tuple[ChoiceState, Span]], other_rows: int) -> None:
        """Give drafts to some of the replies that a pass extends. Its other rows are of prompts."""

    def observe(self, spans: Sequence[Span], seconds: float) -> None:
        """A pass, drafts included, took this long."""

    def retire(self, reply: ChoiceState) -> None:
        """The reply has ended, in whatever way."""


def with_drafts(
    plan: Sequence[tuple[ChoiceState, Span]], drafter: Drafter, store: StateStore
) -> Sequence[tuple[ChoiceState, Span]]:
    """The plan, with the drafts for which there is room. A draft never preempts a reply."""
    replies, other_rows = [], 0
    for reply, span in plan:
        decoding = reply.job.first_token_at is not None and not reply.job.params.beam_width
        gap = reply.gap
        if decoding and gap <= reply.stride and len(span.tokens) == gap + len(reply.forced):
            replies.append((reply, span))
        else:
            other_rows += len(span.tokens)
    if not replies:
        return plan
    try:
        drafter.draft(replies, other_rows)
    except Exception:
        logger.exception("Drafting failed, so this step goes without drafts.")
        for reply, _ in replies:
            reply.draft = ()
    return [(reply, _extended(reply, span, store) if reply.draft else span) for reply, span in plan]


def with_held_text(
    plan: Sequence[tuple[ChoiceState, Span]], store: StateStore
) -> Sequence[tuple[ChoiceState, Span]]:
    """The plan, with a draft for each reply that has none and whose grammar held back text.

    That is the last of a forced run, such as a string's opening quote. The model seldom prefers a
    longer token, so this is part of fast-forward and needs no drafter.
    """
    extended = []
    for reply, span in plan:
        if type(reply) is GuidedChoice and reply.job.params.fast_forward and not reply.draft:
            whole = len(span.tokens) == reply.gap + len(reply.forced)
            if whole and reply.job.first_token_at is not None:
                reply.propose(reply.course.likely())
                span = _extended(reply, span, store) if reply.draft else span
        extended.append((reply, span))
    return extended


def _extended(reply: ChoiceState, span: Span, store: StateStore) -> Span:
    tokens = [*span.tokens, *reply.draft]
    if store.reserve(span.state, span.start + len(tokens)):
        return Span(span.state, span.start, tokens, span.outputs + len(reply.draft))
    reply.draft = ()
    return span
