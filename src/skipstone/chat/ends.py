"""What ends the assistant's turn, found from the template: a fine-tune's configs often omit it."""

import re
from collections.abc import Collection
from typing import NamedTuple

from skipstone.chat.formats import ANALYSIS, CALL_FORMATS, REASONING_FORMATS
from skipstone.chat.formats.harmony import END, Harmony
from skipstone.chat.history import Message
from skipstone.chat.renderer import ChatRenderer
from skipstone.chat.rules import PROBE_QUESTION
from skipstone.errors import ModelError, RequestError
from skipstone.text.tokenizer import Tokenizer

_THOUGHT = "probe-thought"
_ANSWER: Message = {"role": "assistant", "content": "probe-answer"}
_ANSWER |= dict.fromkeys(("reasoning", "reasoning_content", "thinking"), _THOUGHT)
_MARKER = re.compile(r"<\|[^<>|\s]+\|>")


class TurnEnds(NamedTuple):
    ids: frozenset[int] = frozenset()
    text: str = ""  # A marker for which the tokenizer has no token, so the model spells it out.
    inner_ids: frozenset[int] = frozenset()  # As in `ReplyMarkers`.


def turn_ends(renderer: ChatRenderer, tokenizer: Tokenizer) -> TurnEnds:
    try:
        call_format = renderer.tool_support.call_format
    except ModelError:  # A damaged template for tools need not stop the chats that have none.
        call_format = CALL_FORMATS["hermes"]
    ids = {text: id_ for id_, text in tokenizer.added_tokens.items() if text.strip()}
    is_harmony = isinstance(call_format, Harmony)
    end = "" if is_harmony else _end_of_turn(renderer, ids)
    # Phi's turns do end with the token that closes harmony's analysis.
    reasoning = (each for each in REASONING_FORMATS.values() if each and each != ANALYSIS)
    if end in {call_format.opening, *call_format.markers}.union(*reasoning):
        end = ""
    found = frozenset(ids[each] for each in (end, *call_format.ends) if each in ids)
    inner = frozenset([ids[END]] if is_harmony and END in ids else ())
    return TurnEnds(found, "" if end in ids else end, inner)


def _end_of_turn(renderer: ChatRenderer, tokens: Collection[str]) -> str:
    """The token or the marker that follows the assistant's answer, or ""."""
    before, _, after = _render(renderer, [PROBE_QUESTION, _ANSWER]).partition(_ANSWER["content"])
    if after := after.lstrip():
        spelt = _MARKER.match(after)
        end = _token_at_start(after, tokens) or (spelt[0] if spelt else "")
    else:  # Some templates close no turn. Their models stop by opening the user's.
        longer = _render(renderer, [PROBE_QUESTION, _ANSWER, PROBE_QUESTION])
        end = _token_at_start(longer.partition(_ANSWER["content"])[2].lstrip(), tokens)
    # In some formats it closes each part of a reply, and to stop there would lose the answer.
    return "" if end in before.partition(_THOUGHT)[2] else end


def _render(renderer: ChatRenderer, turns: list[Message]) -> str:
    try:
        return renderer.render(turns, [], {}, add_generation_prompt=False)
    except RequestError:
        return ""


def _token_at_start(text: str, tokens: Collection[str]) -> str:
    return max(filter(text.startswith, tokens), key=len, default="")
