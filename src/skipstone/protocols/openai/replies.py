"""The JSON of the replies, from which the OpenAPI document takes its schemas."""

from typing import Any, Literal, NotRequired, TypedDict

from skipstone.types import Origin


class ErrorDetails(TypedDict):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorReply(TypedDict):
    error: ErrorDetails
    detail: str


class ScoredToken(TypedDict):
    token: str
    logprob: float
    bytes: list[int]


class ChatLogprob(ScoredToken):
    top_logprobs: list[ScoredToken]


class ChatLogprobs(TypedDict):
    content: list[ChatLogprob]


class CompletionLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class PromptLogprob(TypedDict):
    logprob: float
    rank: int
    decoded_token: str


class CaptureEntry(TypedDict):
    name: str
    text: str
    logprob: float | None
    append: bool


class TracedToken(TypedDict):
    token_id: int
    token: str
    bytes: list[int]
    prob: float | None


class TracedAlternative(TracedToken):
    masked: bool


class TraceEntry(TracedToken):
    origin: Origin
    latency_ms: float
    top: list[TracedAlternative]


class Annotations(TypedDict, total=False):
    captures: list[CaptureEntry]
    trace: list[TraceEntry]


class PromptDetails(TypedDict, total=False):
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[str, PromptLogprob] | None]


class TokenCounts(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[Literal["cached_tokens"], int]
    completion_tokens_details: NotRequired[dict[Literal["reasoning_tokens"], int]]


class TokenUsage(TypedDict):
    input_tokens: int
    cached_input_tokens: int
    forward_passes: int
    cached_output_tokens: int
    ff_tokens: int | None
    output_tokens: int
    round_trips: int
    token_savings: float | None
    total_latency_ms: float
    avg_latency_ms: float
    ttft_ms: float
    ttfm_ms: float
    mask_times_ms: list[float]
    mask_overheads_ms: list[float]


class _Reply(TypedDict):
    id: str
    model: str
    mtplx_stats: dict[str, float]
    token_usage: TokenUsage
    warnings: NotRequired[list[str]]


class _ChunkedReply(_Reply):
    created: int
    usage: TokenCounts
    kv_transfer_params: NotRequired[dict[Literal["hidden_states_path"], str]]


class _ReplyChoice(Annotations):
    index: int
    finish_reason: Literal["stop", "length", "tool_calls", "function_call"]
    stop_reason: str | int | None
    token_ids: NotRequired[list[int]]


class CompletionChoice(_ReplyChoice, PromptDetails):
    text: str
    logprobs: CompletionLogprobs | None


class CompletionReply(_ChunkedReply):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]


class FunctionCall(TypedDict):
    id: str
    type: Literal["function", "custom"]
    function: NotRequired[dict[Literal["name", "arguments"], str]]
    custom: NotRequired[dict[Literal["name", "input"], str]]


class ChatMessage(TypedDict):
    role: Literal["assistant"]
    content: str | None
    reasoning: NotRequired[str]
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[FunctionCall]]
    function_call: NotRequired[dict[Literal["name", "arguments"], str]]


class ChatChoice(_ReplyChoice):
    message: ChatMessage
    logprobs: ChatLogprobs | None


class ChatReply(_ChunkedReply, PromptDetails):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class OutputItem(TypedDict):
    id: str
    type: str  # "reasoning", "message", or a kind of call such as "function_call".


# A response also has OpenAI's other fields, such as the settings that it repeats.
class ResponsesReply(_Reply, Annotations):
    object: Literal["response"]
    status: Literal["completed", "incomplete"]
    output: list[OutputItem]
    usage: dict[str, Any]
