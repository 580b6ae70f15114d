"""The JSON of the replies, from which the OpenAPI document takes its schemas."""

from typing import Any, Literal, NotRequired, TypeAlias, TypedDict

StopReason: TypeAlias = Literal[
    "end_turn", "tool_use", "stop_sequence", "max_tokens", "model_context_window_exceeded"
]


class MessageUsage(TypedDict):
    input_tokens: int  # Those that were not in the prefix cache.
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int
    output_tokens_details: NotRequired[dict[Literal["thinking_tokens"], int]]


class MessageReply(TypedDict):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[dict[str, Any]]
    stop_reason: StopReason | None
    stop_sequence: str | None
    usage: MessageUsage
    warnings: NotRequired[list[str]]


class CountTokensReply(TypedDict):
    input_tokens: int
    warnings: NotRequired[list[str]]
