"""What a chat template supports, found by rendering small conversations through it.

Searching the source would mislead: templates name formats in comments, and drop some fields.
"""

import re
from typing import Any, NamedTuple

from skipstone.chat.formats import ANALYSIS, CALL_FORMATS, REASONING_FORMATS, ReasoningFormat
from skipstone.chat.formats.base import CallFormat
from skipstone.chat.formats.harmony import CHANNEL, NEXT_MESSAGE
from skipstone.chat.history import Message, as_glm4_turns, as_parts
from skipstone.chat.rules import PROBE_QUESTION, PROBE_TOOLS
from skipstone.chat.settings import ChatSettings
from skipstone.chat.template import ChatTemplate
from skipstone.errors import RequestError
from skipstone.text.tokenizer import Tokenizer

_CALL = {"name": "probe", "arguments": {"key": "probe-value"}}
_SYSTEM: Message = {"role": "system", "content": "probe-rule"}
_EXCHANGE: list[Message] = [
    PROBE_QUESTION,
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": "abcdefghi", "type": "function", "function": _CALL}],
    },
    {"role": "tool", "tool_call_id": "abcdefghi", "name": "probe", "content": "probe-result"},
]


class ToolSupport(NamedTuple):
    call_format: CallFormat
    # Whether the template itself renders tool definitions, and earlier calls and results with and
    # without `tools`. What it does not render is written into the messages' text.
    definitions: bool
    history: bool
    history_without_tools: bool
    system: bool  # Whether it shows a system message.


def wants_parts(template: ChatTemplate) -> bool:
    """Whether the template reads content only as lists of parts, as some vision models' do."""
    if "probe-question" in _try_render(template, [PROBE_QUESTION]):
        return False
    return "probe-question" in _try_render(template, as_parts([PROBE_QUESTION]))


def knows_developer(template: ChatTemplate) -> bool:
    """Many templates print any role, so the source must also name the developer role."""
    if not any(template.mentions(f"{quote}developer{quote}") for quote in "'\""):
        return False
    return "probe-rule" in _try_render(template, [_SYSTEM | {"role": "developer"}, PROBE_QUESTION])


def is_harmony(template: ChatTemplate) -> bool:
    """Whether a reply starts in the header of one of gpt-oss's messages."""
    return template.mentions(CHANNEL) and NEXT_MESSAGE in _try_render(template, [PROBE_QUESTION])


def replies_in_harmony(template: ChatTemplate, settings: ChatSettings) -> bool:
    """No other format can be read out of its messages, whatever the other flag says."""
    named = settings.tool_call_parser == "openai" or settings.reasoning_parser == "openai_gptoss"
    return named or is_harmony(template)


def reasoning_format(
    template: ChatTemplate, tokenizer: Tokenizer, settings: ChatSettings
) -> ReasoningFormat | None:
    if settings.reasoning_parser in REASONING_FORMATS:
        return REASONING_FORMATS[settings.reasoning_parser]
    if is_harmony(template):
        return ANALYSIS
    # Other families have harmony's `<|end|>` too.
    formats = [markers for markers in REASONING_FORMATS.values() if markers and markers != ANALYSIS]
    tokens = set(tokenizer.added_tokens.values())
    found = [markers for markers in formats if any(map(template.mentions, markers))]
    found += [markers for markers in formats if markers.closing in tokens]
    return found[0] if found else None


def tool_support(template: ChatTemplate, settings: ChatSettings, *, parts: bool) -> ToolSupport:
    def shown(messages: list[Message], **variables: Any) -> str:
        return _try_render(template, as_parts(messages) if parts else messages, **variables)

    def has_history(text: str) -> bool:
        return "probe-value" in text and "probe-result" in text

    system = "probe-rule" in shown([_SYSTEM, PROBE_QUESTION])
    glm4, chosen = CALL_FORMATS["glm4"], CALL_FORMATS.get(settings.tool_call_parser or "")
    if replies_in_harmony(template, settings):
        chosen = CALL_FORMATS["openai"]
    text = shown(_EXCHANGE, tools=PROBE_TOOLS)
    if not has_history(text) and chosen in (None, glm4):
        turns = shown(as_glm4_turns(_EXCHANGE, PROBE_TOOLS), tools=PROBE_TOOLS)
        if has_history(turns) and re.search(glm4.signature, turns):
            return ToolSupport(glm4, "probe-purpose" in turns, True, True, system)

    definitions, history = "probe-purpose" in text, has_history(text)
    written = text.partition("probe-question")[2]
    found = next((f for f in CALL_FORMATS.values() if re.search(f.signature, written)), None)
    if chosen is None and not (found and history):
        # Its calls, if it has any, are in a format that no parser here reads.
        return ToolSupport(CALL_FORMATS["hermes"], False, False, False, system)
    # One of vLLM's names covers both of Mistral's formats.
    call_format = found if chosen is None or isinstance(found, type(chosen)) else chosen
    assert call_format is not None
    return ToolSupport(call_format, definitions, history, has_history(shown(_EXCHANGE)), system)


def _try_render(template: ChatTemplate, messages: list[Message], **variables: Any) -> str:
    try:
        return template.render(messages, **variables)
    except RequestError:
        return ""
