"""A request in no protocol's terms. Values from clients are checked later, by `prepare`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from skipstone.images.sources import ImageSource
from skipstone.types import Adapter, SamplingParams


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """How to save a request's hidden states, where the operator has turned export on."""

    include_output: bool = False  # Cover the reply's tokens as well as the prompt's.
    explicit: bool = False  # The client asked for an export, so an impossible one is an error.
    required: bool = False  # The client reads the file, so failing to write it fails the request.


@dataclass(frozen=True, kw_only=True)
class GenerationOptions:
    """What chats and completions have in common."""

    params: SamplingParams = field(default_factory=SamplingParams)
    structural_tag: object = None  # xgrammar's format, in place of `params.constraint`.
    # Enforce what can be of the JSON Schema in `params.constraint`, and warn of the rest.
    relax_format: bool = False
    sample_by_default: bool = False  # Use temperature 1 where the model's default is greedy.
    truncate_prompt_tokens: int | None = None  # -1 keeps as many as fit.
    truncation_side: Literal["left", "right"] = "left"
    cache_salt: str | None = None
    adapter: Adapter | None = None
    priority: int = 0
    export: ExportOptions | None = None
    # The protocol's own name for a field, for error messages: {"messages[2]": "input[3]"}.
    field_names: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class CompletionRequest:
    """Prompts to continue, with no chat template."""

    prompts: Sequence[str | Sequence[int]]
    options: GenerationOptions = field(default_factory=GenerationOptions)
    suffix: str = ""  # The model fills in the middle before it if it can. If not, it is appended.
    add_special_tokens: bool = True
    echo: bool = False  # Set each prompt's `echo` to the prompt's text.
    images: Sequence[ImageSource] = ()  # One for each of the model's image markers in a prompt.


@dataclass(frozen=True, kw_only=True)
class ChatRequest:
    """A conversation to answer. Messages and tools have the form that chat templates read."""

    messages: object
    options: GenerationOptions = field(default_factory=GenerationOptions)
    tools: object = None
    tool_choice: object = None
    parallel_tool_calls: bool = True
    constrain_tool_calls: bool = True  # Hold calls to their tools' schemas with a grammar.
    documents: object = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    thinking_token_budget: int | None = None
    add_generation_prompt: bool | None = None  # By default, unless a message is continued.
    continue_final_message: bool = False
    add_special_tokens: bool = False
    echo: bool = False  # Set the prompt's `echo` to the text of the message that is continued.
