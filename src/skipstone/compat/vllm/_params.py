"""vLLM's sampling parameters, and their meaning in Skipstone's."""

import copy
import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

from skipstone import types
from skipstone.compat.vllm._refusals import StrictFields, one_of, refuse_options
from skipstone.errors import RequestError

# These have the same name and meaning on both sides.
_SHARED = (
    "n", "presence_penalty", "frequency_penalty", "repetition_penalty", "temperature", "top_p",
    "top_k", "min_p", "ignore_eos", "max_tokens", "min_tokens", "prompt_logprobs",
    "skip_special_tokens", "include_stop_str_in_output", "allowed_token_ids",
)  # fmt: skip


class RequestOutputKind(enum.Enum):
    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


@dataclass(slots=True, kw_only=True)
class StructuredOutputsParams(StrictFields):
    json: Any = None  # A schema, as a mapping or as text; or a pydantic model.
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    structural_tag: str | None = None
    whitespace_pattern: str | None = None
    disable_any_whitespace: bool = False


@dataclass(slots=True, kw_only=True)
class GuidedDecodingParams(StructuredOutputsParams):
    """The older name."""


@dataclass(slots=True, kw_only=True)
class SamplingParams(StrictFields):
    """The defaults are vLLM's, whatever the model's. Values are checked when a request starts."""

    n: int = 1
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    max_tokens: int | None = 16
    min_tokens: int = 0
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True  # The decoder in tokenizer.json decides.
    include_stop_str_in_output: bool = False
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None
    truncate_prompt_tokens: int | None = None
    structured_outputs: StructuredOutputsParams | None = None
    extra_args: Mapping[str, Any] | None = None

    # vLLM has dropped these.
    best_of: int | None = None
    use_beam_search: bool = False
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False
    guided_decoding: StructuredOutputsParams | None = None
    logits_processors: Sequence[Any] | None = None

    @classmethod
    def from_optional(cls, **fields: Any) -> Self:
        """None gives a field its default, except in `max_tokens`, where it means no limit."""
        return cls(**{k: v for k, v in fields.items() if v is not None or k == "max_tokens"})

    def clone(self) -> Self:
        return copy.deepcopy(self)


@dataclass(slots=True)
class BeamSearchParams(StrictFields):
    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0
    length_penalty: float = 1.0
    include_stop_str_in_output: bool = False


def translate(params: SamplingParams) -> types.SamplingParams:
    """The engine checks the values; only what vLLM means differently is settled here."""
    if not isinstance(params, SamplingParams):
        kind = f"{type(params).__module__}.{type(params).__name__}"
        raise RequestError(
            f"Use the SamplingParams of skipstone.compat.vllm, not {kind}.", "params"
        )
    if not isinstance(params.output_kind, RequestOutputKind):
        raise RequestError("`output_kind` must be a RequestOutputKind.", "output_kind")
    refuse_options({"logits_processors": params.logits_processors, "extra_args": params.extra_args})
    constraint = _constraint(params)
    # Older programs read `cumulative_logprob` without asking for log-probabilities. Scoring is
    # cheap, except under a constraint, whose forced tokens would each need the head.
    unasked = None if constraint else 0
    return types.SamplingParams(
        **{name: getattr(params, name) for name in _SHARED},
        **_ranking_params(params),
        seed=None if params.seed == -1 else params.seed,
        stop=() if params.stop is None else params.stop,
        stop_token_ids=() if params.stop_token_ids is None else params.stop_token_ids,
        bad_words=() if params.bad_words is None else params.bad_words,
        logit_bias={} if params.logit_bias is None else params.logit_bias,
        logprobs=unasked if params.logprobs is None else params.logprobs,
        constraint=constraint,
    )


def _constraint(params: SamplingParams) -> types.Constraint | None:
    if params.structured_outputs is None and params.guided_decoding is None:
        return None
    name = "structured_outputs"
    given = one_of(name, params.structured_outputs, "guided_decoding", params.guided_decoding)
    if not isinstance(given, StructuredOutputsParams):
        raise RequestError(f"`{name}` must be a StructuredOutputsParams.", name)
    refuse_options({"structural_tag": given.structural_tag})
    if given.json_object and given.json is not None:
        raise RequestError("Give `json` or `json_object`, not both.", name)
    schema = {"type": "object"} if given.json_object else given.json
    # Without a pattern, JSON has the fixed spacing that `disable_any_whitespace` asks for.
    spaced = schema is not None and not given.disable_any_whitespace
    return types.Constraint(
        json=schema,
        regex=given.regex,
        choice=given.choice,
        grammar=given.grammar,
        whitespace_pattern=given.whitespace_pattern if spaced else None,
    )


def _ranking_params(params: SamplingParams) -> dict[str, Any]:
    if params.use_beam_search:
        return {
            "beam_width": params.n if params.best_of is None else params.best_of,
            "length_penalty": params.length_penalty,
            "early_stopping": params.early_stopping,
        }
    for name, default in (("length_penalty", 1), ("early_stopping", False)):
        if getattr(params, name) != default:
            raise RequestError(
                f"`{name}` acts only in a beam search. Leave it out, or set `use_beam_search`.",
                name,
            )
    # vLLM ranks samples by their summed log-probabilities, whatever their lengths.
    return {"best_of": params.best_of, "length_penalty": 0}
