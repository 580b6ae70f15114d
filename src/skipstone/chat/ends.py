"""What ends the assistant's turn, found from the template: a fine-tune's configs often omit it."""

import re
from collections.abc import Collection
from typing import NamedTuple

from skipstone.chat.formats import CALL_FORMATS, REASONING_FORMATS
from skipstone.chat.formats.harmony import Harmony
from skipstone.chat.history import Message
from skipstone.chat.renderer import ChatRenderer
from skipstone.chat.rules import PROBE_QUESTION
from skipstone.errors import ModelError, RequestError
from skipstone.text.tokenizer import Tokenizer

_ANSWER: Message = {"role": "assistant", "content": "probe-answer"}
_MARKER = re.compile(r"<\|[^<>|\s]+\|>")


class TurnEnds(NamedTuple):
    ids: frozenset[int] = frozenset()
    text: str = ""  # A marker for which the tokenizer has no token, so the model spells it out.


def turn_ends(renderer: ChatRenderer, tokenizer: Tokenizer) -> TurnEnds:
    try:
        call_format = renderer.tool_support.call_format
    except ModelError:  # A damaged template for tools need not stop the chats that have none.
        call_format = CALL_FORMATS["hermes"]
    ids = {text: id_ for id_, text in tokenizer.added_tokens.items() if text.strip()}
    ends, text = list(call_format.ends), ""
    if not isinstance(call_format, Harmony):  # Its history has `<|end|>`, which ends no turn.
        own = _after_answer(renderer, [])
        # Some templates close no turn. Their models stop by opening the user's.
        end = _token_at_start(own or _after_answer(renderer, [PROBE_QUESTION]), ids)
        if not end and (spelt := _MARKER.match(own)):
            text = spelt[0]
        within_reply = {call_format.opening, *call_format.markers}.union(
            *filter(None, REASONING_FORMATS.values())
        )
        ends += [] if end in within_reply else [end]
    return TurnEnds(frozenset(ids[end] for end in ends if end in ids), text)


def _after_answer(renderer: ChatRenderer, following: list[Message]) -> str:
    try:
        text = renderer.render([PROBE_QUESTION, _ANSWER, *following], [], {}, False)
    except RequestError:
        return ""
    return text.partition(_ANSWER["content"])[2].lstrip()


def _token_at_start(text: str, tokens: Collection[str]) -> str:
    return max(filter(text.startswith, tokens), key=len, default="")
