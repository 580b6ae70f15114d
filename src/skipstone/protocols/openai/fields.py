"""The fields that OpenAI's three routes share, and their meaning in the frontend's terms."""

from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

import msgspec

from skipstone.engine.params import MAX_CHOICES
from skipstone.errors import RequestError
from skipstone.frontend.request import ChatRequest, ExportOptions, GenerationOptions
from skipstone.protocols.base import GenerationBody
from skipstone.protocols.body import Body, doc
from skipstone.protocols.openai.aliases import translate_aliases
from skipstone.protocols.openai.constraints import ConstraintFields
from skipstone.protocols.openai.generation_config import GenerationConfig
from skipstone.types import SamplingParams

# The fields that can ask for a constraint. `text` is the Responses API's.
CONSTRAINT_FIELDS = {*ConstraintFields.__struct_fields__, "text"} - {
    *GenerationBody.__struct_fields__
}


class StreamOptions(Body):
    include_usage: Annotated[bool | None, doc("Send the usage in a last chunk of its own.")] = None


class _ExportFields(msgspec.Struct):
    """Any other key is skipped: `hidden_states_path` above all, as no request chooses a path."""

    export_hidden_states: bool | None = None
    include_output_tokens: bool | None = None


class SamplingFields(ConstraintFields, kw_only=True):
    """Only types are checked here. The engine checks ranges, for every caller alike."""

    stream_options: StreamOptions | None = None
    return_token_ids: Annotated[bool, doc("Add the prompt's and the reply's token ids.")] = False
    cache_salt: Annotated[str | None, doc("Different salts share no cached prefix.")] = None
    priority: Annotated[int, doc("Lower goes first.")] = 0
    generation_config: Annotated[
        str | dict[str, Any] | None,
        doc("transformers' `GenerationConfig` as JSON. The request's own fields win over it."),
    ] = None
    truncate_prompt_tokens: Annotated[
        int | None, doc("Cut the prompt to this many tokens, or with -1, to what fits.")
    ] = None
    truncation_side: Annotated[Literal["left", "right"], doc("The end that is cut.")] = "left"
    use_beam_search: Annotated[bool | None, doc("Search with `best_of` beams, or `n`.")] = None
    kv_transfer_params: Annotated[
        dict[str, Any] | None, doc("Options for a server that exports hidden states.")
    ] = None

    # Those below have the names of `SamplingParams`, which also holds their defaults.
    max_tokens: Annotated[int | None, doc("The most tokens in each choice.")] = None
    min_tokens: Annotated[int | None, doc("Nothing ends a choice sooner.")] = None
    n: Annotated[int | None, doc(f"Choices for each prompt, up to {MAX_CHOICES}.")] = None
    best_of: Annotated[int | None, doc("Sample this many, and return the best `n`.")] = None
    length_penalty: Annotated[float | None, doc("Above 0 favours longer candidates.")] = None
    early_stopping: Annotated[
        bool | Literal["never"] | None, doc("When a beam search ends, as in transformers.")
    ] = None
    temperature: Annotated[float | None, doc("0 to 100; 0 is greedy.")] = None
    top_k: Annotated[int | None, doc("Keep this many tokens; 0 or -1 is off.")] = None
    top_p: Annotated[float | None, doc("Keep the likeliest tokens that add up to this.")] = None
    min_p: Annotated[float | None, doc("Keep tokens this likely, relative to the top.")] = None
    seed: Annotated[int | None, doc("The same request and seed give the same reply.")] = None
    presence_penalty: Annotated[float | None, doc("-2 to 2, once for a token used.")] = None
    frequency_penalty: Annotated[float | None, doc("-2 to 2, for each use of a token.")] = None
    repetition_penalty: Annotated[float | None, doc("Above 1 discourages repeats.")] = None
    logit_bias: Annotated[dict[int, float] | None, doc("Token id to -100 to 100.")] = None
    allowed_token_ids: Annotated[list[int] | None, doc("Only these can be drawn.")] = None
    bad_words: Annotated[list[str] | None, doc("Words that may not be generated.")] = None
    stop: Annotated[str | list[str] | None, doc("Text that ends a choice.")] = None
    stop_token_ids: Annotated[list[int] | None, doc("Tokens that end a choice.")] = None
    ignore_eos: Annotated[bool | None, doc("Go on past the model's end tokens.")] = None
    include_stop_str_in_output: Annotated[bool | None, doc("Send the stop string too.")] = None
    skip_special_tokens: Annotated[bool | None, doc("False shows special tokens.")] = None
    prompt_logprobs: Annotated[
        int | None, doc("Score the prompt, with this many alternatives a token.")
    ] = None
    fast_forward: Annotated[bool | None, doc("False spends a pass on each forced token.")] = None
    trace: Annotated[int | None, doc("Trace every token, with this many alternatives.")] = None

    UNSUPPORTED: ClassVar[Mapping[str, tuple[object, ...]]] = {"logits_processors": ([],)}
    IGNORED: ClassVar[frozenset[str]] = ConstraintFields.IGNORED | {"metadata", "store", "user"}

    @classmethod
    def translate(cls, fields: dict[str, Any]) -> dict[str, str]:
        constrained = any(
            fields.get(name) not in (None, {"type": "text"}) for name in CONSTRAINT_FIELDS
        )
        return translate_aliases(fields, cls.__struct_fields__, constrained)

    def __post_init__(self) -> None:
        config = self._config
        for name, value in config.request_fields().items():
            if getattr(self, name) is None:
                setattr(self, name, value)
        if config.eos_token_ids and not self.ignore_eos:  # They replace the model's own.
            self.stop_token_ids = [*(self.stop_token_ids or ()), *config.eos_token_ids]
            self.ignore_eos = True
        if (limit := self.truncate_prompt_tokens) is not None and limit < 1 and limit != -1:
            raise RequestError(
                "`truncate_prompt_tokens` must be at least 1, or -1 for what fits.",
                "truncate_prompt_tokens",
            )

    @cached_property
    def _config(self) -> GenerationConfig:
        return GenerationConfig.read(self.generation_config)

    @property
    def include_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def options(self, field_names: Mapping[str, str], **overrides: Any) -> GenerationOptions:
        """`overrides` are sampling parameters that a route spells, or defaults, in its own way."""
        given = {name: getattr(self, name) for name in _SAMPLING_FIELDS}
        if self.use_beam_search:
            width = (self.n or 1) if self.best_of is None else self.best_of
            given.update(beam_width=width, best_of=None)
        elif self.best_of == 1:  # OpenAI's default, which clients send beside any `n`.
            given["best_of"] = None
        if self.seed == -1:  # How clients of vLLM and llama.cpp ask for a random seed.
            given["seed"] = None
        given = {name: value for name, value in (given | overrides).items() if value is not None}
        width_field = "n" if self.best_of is None else "best_of"
        options = GenerationOptions(
            params=SamplingParams(**given),
            sample_by_default=bool(self._config.do_sample),
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            truncation_side=self.truncation_side,
            cache_salt=self.cache_salt,
            priority=self.priority,
            export=self.export_options(),
            field_names={"beam_width": width_field, "export": "kv_transfer_params", **field_names},
        )
        return self.constrain(options)

    def export_options(self) -> ExportOptions | None:
        try:
            fields = msgspec.convert(self.kv_transfer_params or {}, _ExportFields)
        except msgspec.ValidationError as error:
            message = f"`kv_transfer_params` is invalid. {error}."
            raise RequestError(message, "kv_transfer_params") from None
        if fields.export_hidden_states is False:
            return None
        explicit = bool(self.kv_transfer_params)
        return ExportOptions(
            include_output=bool(fields.include_output_tokens),
            explicit=explicit,
            # Only a client that sends options, or that checks the token ids, reads the path.
            required=explicit or self.return_token_ids,
        )


_SAMPLING_FIELDS = SamplingParams.__dataclass_fields__.keys() & SamplingFields.__struct_fields__


class ConversationFields(SamplingFields, kw_only=True):
    """What chat and the Responses API share. The frontend checks messages and tools."""

    tools: Annotated[list[Any] | None, doc("Functions that the model may call.")] = None
    tool_choice: Annotated[
        str | dict[str, Any] | None, doc('"auto", "none", "required", or one function.')
    ] = None
    parallel_tool_calls: Annotated[bool, doc("If false, a reply has one call at most.")] = True
    chat_template_kwargs: Annotated[dict[str, Any] | None, doc("The template's variables.")] = None
    enable_thinking: Annotated[bool | None, doc("Sets the template's variable.")] = None
    thinking_token_budget: Annotated[
        int | None, doc("Reasoning is closed after this many tokens. -1 is no limit.")
    ] = None
    include_reasoning: Annotated[bool, doc("If false, the reply leaves reasoning out.")] = True

    TAKES_IMAGES: ClassVar[bool] = True
    IGNORED: ClassVar[frozenset[str]] = SamplingFields.IGNORED | {
        "prompt_cache_key",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
    }

    def chat_request(
        self, messages: object, tools: object, effort: str | None, options: GenerationOptions
    ) -> ChatRequest:
        variables: dict[str, Any] = {}
        if effort is not None:
            variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        if self.enable_thinking is not None:
            variables["enable_thinking"] = self.enable_thinking
        return ChatRequest(
            messages=messages,
            options=options,
            tools=tools,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            chat_template_kwargs=variables | (self.chat_template_kwargs or {}),
            thinking_token_budget=self.thinking_token_budget,
        )
