"""The bodies of `/v1/messages` and `/v1/messages/count_tokens`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from skipstone.errors import RequestError
from skipstone.frontend.generation import Generation
from skipstone.frontend.prepare import render_prompt
from skipstone.frontend.request import ChatRequest, GenerationOptions
from skipstone.loaded import LoadedModel
from skipstone.protocols.anthropic.history import History
from skipstone.protocols.anthropic.renderer import MessageRenderer
from skipstone.protocols.anthropic.tools import ToolChoice, Tools
from skipstone.protocols.base import GenerationBody
from skipstone.protocols.body import Body, doc
from skipstone.types import Constraint, SamplingParams

# Whether the model thinks. "between_tools" means "disabled" to the models that refuse that word.
_THINKS = {"enabled": True, "adaptive": True, "disabled": False, "between_tools": False}


class ThinkingConfig(Body):
    type: Annotated[str, doc('"enabled", "adaptive", "disabled" or "between_tools".')]
    budget_tokens: Annotated[int | None, doc("Thinking is closed after this many tokens.")] = None
    display: Annotated[str | None, doc('"omitted" leaves the text out of the blocks.')] = None


class OutputFormat(Body):
    type: Literal["json_schema"]
    schema: Annotated[dict[str, Any], doc("The JSON Schema that the reply follows.")]


class OutputConfig(Body):
    effort: Annotated[str | None, doc("As `reasoning_effort` in chat.")] = None
    format: OutputFormat | None = None


class CountTokensBody(GenerationBody, kw_only=True):
    """The fields that decide a prompt's tokens."""

    messages: Annotated[list[Any], doc("A last message of the assistant's is continued.")]
    system: Annotated[str | list[Any] | None, doc("Text, or text blocks.")] = None
    tools: Annotated[list[Any] | None, doc("Each with a `name` and an `input_schema`.")] = None
    tool_choice: ToolChoice | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None

    UNSUPPORTED: ClassVar[Mapping[str, tuple[object, ...]]] = {"thread": ()}
    TAKES_IMAGES: ClassVar[bool] = True
    IGNORED: ClassVar[frozenset[str]] = frozenset(
        {
            "anthropic_beta",
            "anthropic_version",
            "betas",
            "billing_policy",
            "cache_control",  # Every prompt is cached.
            "context_management",  # It allows edits to the history, and demands none.
            "diagnostics",
            "fallback_credit_token",
            "fallbacks",
            "inference_geo",
            "metadata",
            "server_timeout_minutes",
            "service_tier",
            "speed",
        }
    )
    EXAMPLE: ClassVar[Mapping[str, Any]] = {
        "messages": [{"role": "user", "content": "What is the capital of France?"}]
    }

    def to_request(self) -> ChatRequest:
        history = History(self.system, self.messages)
        tools = Tools(self.tools or (), history.tool_changes)
        self.warnings.extend([*history.warnings, *tools.warnings])
        names = {
            **history.field_names,
            **tools.field_names,
            "prompt": "messages",
            "stop": "stop_sequences",
            "thinking_token_budget": "thinking.budget_tokens",
        }
        choice, thinking = self.tool_choice, self.thinking
        limited = thinking is not None and thinking.type == "enabled"
        return ChatRequest(
            messages=history.messages,
            options=GenerationOptions(field_names=names),
            tools=tools.functions,
            tool_choice=tools.choice(choice),
            parallel_tool_calls=not (choice and choice.disable_parallel_tool_use),
            chat_template_kwargs=self._template_variables(history.effort),
            thinking_token_budget=thinking.budget_tokens if thinking and limited else None,
            continue_final_message=history.prefilled,
        )

    def count(self, model: LoadedModel) -> int:
        """The prompt's length in tokens. Repairs to the history are added to `warnings`."""
        prompt = render_prompt(model, self.to_request())
        self.warnings.extend(prompt.warnings)
        return len(prompt.token_ids)

    def _template_variables(self, effort: str | None) -> dict[str, Any]:
        variables: dict[str, Any] = {}
        if effort := effort or (self.output_config.effort if self.output_config else None):
            variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        if self.thinking and self.thinking.type in _THINKS:
            variables["enable_thinking"] = _THINKS[self.thinking.type]
        elif self.thinking:
            self.warnings.append(
                f"This server does not know the `thinking` type {self.thinking.type[:40]!r}, so "
                "the model thinks as it does by default."
            )
        return variables


class MessagesBody(CountTokensBody, kw_only=True):
    max_tokens: Annotated[int, doc("The most tokens, thinking included. 0 only fills the cache.")]
    stop_sequences: Annotated[list[str] | None, doc("Text that ends the reply.")] = None
    temperature: Annotated[float | None, doc("0 to 100; 0 is greedy.")] = None
    top_k: Annotated[int | None, doc("Keep this many tokens; 0 or -1 is off.")] = None
    top_p: Annotated[float | None, doc("Keep the likeliest tokens that add up to this.")] = None
    output_format: Annotated[OutputFormat | None, doc("As `output_config.format`.")] = None
    cache_salt: Annotated[str | None, doc("Different salts share no cached prefix.")] = None

    EXAMPLE: ClassVar[Mapping[str, Any]] = {**CountTokensBody.EXAMPLE, "max_tokens": 16}
    ID_PREFIX: ClassVar[str] = "msg"

    def to_request(self) -> ChatRequest:
        request = super().to_request()
        field, form = "output_format", self.output_format
        if self.output_config and self.output_config.format:
            field, form = "output_config.format", self.output_config.format
        if form and request.continue_final_message:
            raise RequestError(
                f"`{field}` describes a whole reply, so it cannot continue the assistant's last "
                "message. Leave one of them out.",
                field,
            )
        params = SamplingParams(
            max_tokens=self.max_tokens,
            stop=self.stop_sequences or (),
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            constraint=Constraint(json=form.schema) if form else None,
        )
        options = GenerationOptions(
            params=params,
            relax_format=True,
            cache_salt=self.cache_salt,
            field_names={**request.options.field_names, "constraint": field},
        )
        return replace(request, options=options)

    def renderer(self, generation: Generation, reply_id: str) -> MessageRenderer:
        omitted = self.thinking is not None and self.thinking.display == "omitted"
        return MessageRenderer(generation, reply_id, omit_thinking=omitted)
