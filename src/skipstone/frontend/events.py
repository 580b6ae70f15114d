"""What a running request reports. A protocol's renderer turns these into its own frames."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from skipstone.chat.reply_parts import Content as Content
from skipstone.chat.reply_parts import Reasoning as Reasoning
from skipstone.frontend.summary import Summary
from skipstone.types import Delta, ToolCall


class CallStarted(NamedTuple):
    """Its `CallArguments` follow in this and later updates, until it ends."""

    id: str
    name: str
    number: int  # Among its choice's tool calls, from 0.


class CallArguments(NamedTuple):
    """A piece of the JSON of a tool call's arguments. The pieces join to the whole."""

    text: str
    number: int


class CallFinished(NamedTuple):
    call: ToolCall


class CallInterrupted(NamedTuple):
    """Ends a call that has started and will not be whole. Its arguments so far are never JSON.

    Either a token limit cut it, or it is malformed and all its text follows as `Content`.
    """

    number: int


class Finished(NamedTuple):
    """The last event of a choice."""

    reason: Literal["stop", "length", "tool_calls"]
    stop_reason: str | int | None  # The stop string or token id that ended it.


Event: TypeAlias = (
    Content | Reasoning | CallStarted | CallArguments | CallFinished | CallInterrupted | Finished
)


@dataclass(frozen=True, kw_only=True)
class PreparedPrompt:
    """A prompt as the engine gets it, and the text that goes around each of its choices."""

    token_ids: Sequence[int]
    echo: str = ""  # What a choice starts with, if the request asks for an echo.
    # The end of the text, which token healing took off `token_ids` and each choice repeats.
    healed: str = ""
    suffix: str = ""  # What a choice ends with.


@dataclass(slots=True)
class Update:
    """What one engine step added to one choice."""

    index: int  # Among all the request's choices: prompt p has those from p * n.
    prompt: PreparedPrompt
    is_first: bool  # Of its choice.
    delta: Delta  # For token ids, logprobs, captures and traces. Its text is in `events`.
    events: list[Event]
    summary: Summary | None = None  # On the request's very last update only.
