"""The fields that every generating route takes, and the core requests that they become."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal
from uuid import uuid4

from skipstone.engine.params import MAX_CHOICES
from skipstone.errors import RequestError
from skipstone.loaded import LoadedModel
from skipstone.server.constraints.fields import ConstrainedBody, Guide
from skipstone.server.generation_config import GenerationConfig
from skipstone.server.http.body import Body, doc
from skipstone.server.http.errors import ApiError
from skipstone.types import Markup, Request, SamplingParams


class StreamOptions(Body):
    include_usage: Annotated[bool | None, doc("Send the usage in a last chunk of its own.")] = None


class GenerationBody(ConstrainedBody, kw_only=True, dict=True):
    """Only types are checked here. The engine checks ranges, for every way into it alike."""

    model: Annotated[str | None, doc("A name from `/v1/models`; by default, the first.")] = None
    stream: Annotated[bool, doc("Reply with server-sent events.")] = False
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
    HARMLESS: ClassVar[frozenset[str]] = ConstrainedBody.HARMLESS | {"metadata", "store", "user"}

    def __post_init__(self) -> None:
        config = self._config
        for name, value in config.request_fields().items():
            if getattr(self, name) is None:
                setattr(self, name, value)
        if config.end_ids and not self.ignore_eos:  # They take the place of the model's own.
            self.stop_token_ids = [*(self.stop_token_ids or ()), *config.end_ids]
            self.ignore_eos = True
        if (most := self.truncate_prompt_tokens) is not None and most < 1 and most != -1:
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

    @property
    def seeded(self) -> bool:
        """Clients of vLLM and llama.cpp ask for a random seed with -1."""
        return self.seed not in (None, -1)

    def sampling_params(self, **overrides: Any) -> SamplingParams:
        """`overrides` are the fields that a route spells, or defaults, in its own way."""
        given = {name: getattr(self, name) for name in _SAMPLING_FIELDS}
        if self.use_beam_search:
            width = (self.n or 1) if self.best_of is None else self.best_of
            given.update(beam_width=width, best_of=None)
        elif self.best_of == 1:  # OpenAI's default, which clients send beside any `n`.
            given["best_of"] = None
        if not self.seeded:
            given["seed"] = None
        given |= overrides
        return SamplingParams(**{name: value for name, value in given.items() if value is not None})

    def request(
        self,
        model: LoadedModel,
        prompt: Sequence[int],
        params: SamplingParams,
        spelling: Mapping[str, str],
        *,
        guide: Guide | None = None,
        markup: Markup | None = None,
        heal: bool = False,
    ) -> Request:
        """A checked request, with its constraint compiled.

        `spelling` maps the engine's name for a field to the route's.
        """
        if guide:
            params = replace(params, constraint=guide.constraint)
            spelling = {"constraint": guide.field, **spelling}
        if guide and guide.shown_ids:
            markup = markup or Markup()
            markup = replace(markup, shown_ids=markup.shown_ids | guide.shown_ids)
        if self._config.do_sample and params.temperature is None and not model.defaults.temperature:
            params = replace(params, temperature=1.0)
        request = Request(
            id=uuid4().hex,
            prompt=self.truncated(prompt, model, params.max_tokens),
            params=params,
            cache_salt=self.cache_salt,
            priority=self.priority,
            markup=markup,
            heal=heal,
        )
        try:
            return model.check(request)
        except RequestError as error:
            # Agents trim their history when they see this code.
            overlong = error.param == "prompt" and len(request.prompt) >= model.max_model_len
            code = "context_length_exceeded" if overlong else None
            spelling = {"beam_width": "n" if self.best_of is None else "best_of", **spelling}
            param = spelling.get(error.param or "", error.param)
            message = str(error).replace(f"`{error.param}`", f"`{param}`")
            raise ApiError(400, message, param=param, code=code) from None

    def truncated(
        self, prompt: Sequence[int], model: LoadedModel, max_tokens: int | None, beside: int = 0
    ) -> Sequence[int]:
        """`beside` counts the tokens that will join the prompt, and may not be cut."""
        if (most := self.truncate_prompt_tokens) is None:
            return prompt
        if most == -1:
            # A limit that fills the context asks for no limit, rather than for no prompt.
            fits = max_tokens is not None and 0 <= max_tokens < model.max_model_len
            most = model.max_model_len - ((max_tokens or 0) if fits else 1)
        if most < beside:
            raise RequestError(
                "The `suffix` alone is longer than `truncate_prompt_tokens` allows. Shorten it.",
                "suffix",
            )
        kept = min(len(prompt), most - beside)
        return prompt[:kept] if self.truncation_side == "right" else prompt[len(prompt) - kept :]


_SAMPLING_FIELDS = SamplingParams.__dataclass_fields__.keys() & GenerationBody.__struct_fields__
