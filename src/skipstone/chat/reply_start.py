"""The state in which a reply begins, from how its prompt ends."""

from skipstone.chat.formats import ANALYSIS, ReasoningFormat, harmony
from skipstone.chat.parser import ReplyFormat
from skipstone.chat.tools import ToolSet


def plain_reply(markers: ReasoningFormat | None, prompt: str, continued: str) -> ReplyFormat:
    if markers is None:
        return ReplyFormat()
    if not continued.strip():
        return ReplyFormat(markers, starts_in_reasoning=prompt.rstrip().endswith(markers.opening))
    if continued.lstrip().startswith(markers.opening) and markers.closing not in continued:
        return ReplyFormat(markers, starts_in_reasoning=True)
    return ReplyFormat()  # The answer has begun.


def harmony_reply(
    prompt: str,
    budget: int | None,
    tool_set: ToolSet,
    *,
    reasons: bool,
    switched_off: bool,
    continuing: bool,
) -> tuple[str, ReplyFormat]:
    """The template has no switch for reasoning, so the prompt gets an empty message of it."""
    answering = continuing
    if switched_off and prompt.endswith(harmony.NEXT_MESSAGE):
        answering = not tool_set.tools
        prompt += harmony.ANALYSIS + harmony.END + harmony.NEXT_MESSAGE + harmony.FINAL * answering
    return prompt, ReplyFormat(
        ANALYSIS if reasons or budget is not None else None,
        in_messages=True,
        starts_in_answer=answering,
        has_budget=budget is not None,
    )
