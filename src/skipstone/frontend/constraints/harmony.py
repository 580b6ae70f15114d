"""The grammar of a whole reply in harmony, for a request with tools.

A call has no one marker to wait for, since its recipient may come before its channel. So the
grammar runs from the reply's first token, and leaves the text of the other messages free.
"""

from collections.abc import Mapping

from skipstone.chat.formats.harmony import (
    CHANNEL,
    CONSTRAIN,
    END,
    MARKERS,
    MESSAGE,
    NAMESPACE,
    NEXT_MESSAGE,
)
from skipstone.chat.parser import ReplyFormat
from skipstone.frontend.constraints.lark import ANY, LarkWriter, either, without
from skipstone.grammar.source import lark_literal
from skipstone.types import Constraint


def harmony_reply(
    lark: LarkWriter,
    reply_format: ReplyFormat,
    arguments: Mapping[str, str],
    answer: Constraint | None,
) -> str:
    """`arguments` has an expression for each tool's. `answer` is what the final message must be."""
    channel, message = lark.text(CHANNEL), lark.text(MESSAGE)
    next_message = lark.text(END + NEXT_MESSAGE)
    content_type = lark.rule(f'(" "? {lark.text(CONSTRAIN)} "json" | " json" | " code")? {message}')
    # The model also calls functions from its analysis channel.
    call_channel = lark.rule(f'{channel} ("commentary" | "analysis")')
    calls = []
    for name, expression in arguments.items():
        recipient = lark_literal(f" to={NAMESPACE}{name}")
        header = either([f"{call_channel} {recipient}", f"{recipient} {call_channel}"])
        calls.append(f"{header} {content_type} {expression}")
    call = lark.rule(either(calls))

    # No text includes a special token, and a mask is quickest where any text will do.
    spelt = [marker for marker in MARKERS if marker not in lark.special_texts]
    text = without(*spelt) if spelt else ANY
    closed_text = f"{lark.until(text, END)} {lark.text(NEXT_MESSAGE)}"
    required = reply_format.tool_set.required
    final = lark.json(answer.json, answer.whitespace_pattern) if answer else lark.terminal(ANY)
    if reply_format.starts_in_answer:
        return f"{next_message} {call}" if required else final

    is_free = not (required or answer)
    earlier, last = [], [call]
    # Reasoning that no parser takes out would be content, which must then meet the constraint.
    if (reply_format.reasoning or is_free) and not reply_format.has_budget:
        earlier.append(f'{channel} "analysis" {message} {closed_text}')
    if is_free:
        earlier.append(f'{channel} "commentary" {message} {closed_text}')
        last.append(f'{channel} "commentary" {message} {lark.terminal(text)}')
    if not required:
        last.append(f'{channel} "final" {content_type} {final}')
    # A model that is kept from the answer that it wants might otherwise reason again for ever.
    repeat = "*" if is_free else "?"
    return f"{either(earlier)}{repeat} {either(last)}" if earlier else either(last)
