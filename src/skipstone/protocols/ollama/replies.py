"""The JSON of the replies, from which the OpenAPI document takes its schemas."""

from typing import Any, Literal, NotRequired, TypeAlias, TypedDict

from skipstone.protocols.openai.replies import ChatLogprob

Capability: TypeAlias = Literal[
    "completion", "tools", "thinking", "vision", "insert", "embedding", "rerank"
]


class _Statistics(TypedDict, total=False):
    """Durations are in nanoseconds."""

    total_duration: int
    load_duration: int
    prompt_eval_count: int
    prompt_eval_cached_count: int
    prompt_eval_duration: int
    eval_count: int
    eval_duration: int


class _Reply(_Statistics):
    model: str
    created_at: str
    done: bool
    done_reason: Literal["stop", "length", "load", "unload"]
    logprobs: NotRequired[list[ChatLogprob]]
    warnings: NotRequired[list[str]]


class OllamaCall(TypedDict):
    id: str
    function: dict[Literal["index", "name", "arguments"], Any]


class OllamaMessage(TypedDict):
    role: Literal["assistant"]
    content: str
    thinking: NotRequired[str]
    tool_calls: NotRequired[list[OllamaCall]]


class OllamaChatReply(_Reply):
    message: OllamaMessage


class GenerateReply(_Reply):
    response: str
    thinking: NotRequired[str]


class ModelDetails(TypedDict):
    parent_model: str
    format: str
    family: str
    families: list[str]
    parameter_size: str
    quantization_level: str


class ListedModel(TypedDict):
    name: str
    model: str
    modified_at: str
    digest: str
    size: int
    details: ModelDetails
    capabilities: NotRequired[list[Capability]]  # Of a model that does not generate.


class RunningModel(ListedModel):
    expires_at: str
    size_vram: int
    context_length: int


class TagsReply(TypedDict):
    models: list[ListedModel]


class PsReply(TypedDict):
    models: list[RunningModel]


class ShowReply(TypedDict):
    modified_at: str
    template: str
    parameters: str
    details: ModelDetails
    model_info: dict[str, str | int]
    capabilities: list[Capability]


class VersionReply(TypedDict):
    version: str
