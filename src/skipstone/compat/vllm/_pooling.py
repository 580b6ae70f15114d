"""vLLM's parameters and outputs for embedding and scoring."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

from skipstone.compat.vllm._refusals import StrictFields, refuse_options
from skipstone.errors import RequestError
from skipstone.pooling.requests import EmbedRequest, ScoreRequest, Truncation

if TYPE_CHECKING:
    from skipstone.backends.protocol import Floats
    from skipstone.pooling.worker import LoadedPooler

_Output = TypeVar("_Output")


@dataclass(slots=True, kw_only=True)
class PoolingParams(StrictFields):
    truncate_prompt_tokens: int | None = None
    dimensions: int | None = None
    # Whether to normalize a vector, or to apply a reranker's activation. The others are its old
    # names.
    use_activation: bool | None = None
    normalize: bool | None = None
    activation: bool | None = None
    softmax: bool | None = None
    task: str | None = None


@dataclass
class PoolingOutput:
    data: Any  # A NumPy array, where vLLM has a tensor.


@dataclass
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass
class ScoringOutput:
    score: float


@dataclass
class PoolingRequestOutput(Generic[_Output]):
    request_id: str
    outputs: _Output
    prompt_token_ids: list[int]
    num_cached_tokens: int = 0
    finished: bool = True


class EmbeddingRequestOutput(PoolingRequestOutput[EmbeddingOutput]):
    pass


class ScoringRequestOutput(PoolingRequestOutput[ScoringOutput]):
    pass


def text_of(prompt: object) -> Any:
    """A prompt's token ids if it has them, and otherwise its text."""
    if not isinstance(prompt, Mapping):
        return prompt
    fields = dict(prompt)
    text, ids = fields.pop("prompt", None), fields.pop("prompt_token_ids", None)
    refuse_options(fields)
    return text if ids is None else ids


def embed_all(
    pooler: "LoadedPooler",
    texts: Sequence[Any],
    each_params: Sequence[object],
    tokenization: Mapping[str, Any],
) -> list[tuple["Floats", list[int]]]:
    """Each text's vector and tokens. Every text is checked before any runs."""
    jobs = []
    for given, run in groupby(zip(each_params, texts, strict=True), lambda pair: pair[0]):
        params, options = _checked(given), dict(tokenization)
        special = options.pop("add_special_tokens", True)
        request = EmbedRequest(
            texts=[text for _, text in run],
            dimensions=params.dimensions,
            normalize=_first(params.use_activation, params.normalize),
            add_special_tokens=special,
            truncation=_truncation(params, options),
        )
        jobs.append(pooler.prepare(request))
    return [
        (vector, list(text.token_ids))
        for job in jobs
        for vector, text in zip(pooler.run(job), job.texts, strict=True)
    ]


def score_all(
    pooler: "LoadedPooler",
    pairs: Sequence[tuple[str, str]],
    given: object,
    tokenization: Mapping[str, Any],
) -> list[tuple[float, list[int]]]:
    """Each pair's score and tokens."""
    params = _checked(given)
    wanted = _first(params.use_activation, params.activation, params.softmax)
    truncation = _truncation(params, dict(tokenization))
    # As in vLLM, True asks for the model's own activation, which may be none.
    activation = None if wanted is True else wanted
    job = pooler.prepare(ScoreRequest(pairs=pairs, activation=activation, truncation=truncation))
    rows = job.pair_rows or [(row,) for row in range(len(pairs))]
    tokens = ([id_ for row in pair for id_ in job.texts[row].token_ids] for pair in rows)
    return list(zip(pooler.run(job).tolist(), tokens, strict=True))


def _checked(params: object) -> PoolingParams:
    if params is not None and not isinstance(params, PoolingParams):
        raise RequestError("`pooling_params` must be a PoolingParams.", "pooling_params")
    return params or PoolingParams()


def _first(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)


def _truncation(params: PoolingParams, options: dict[str, Any]) -> Truncation | None:
    """`options` are vLLM's `tokenization_kwargs`, in its own words or in transformers'."""
    keep = _first(options.pop("truncate_prompt_tokens", None), params.truncate_prompt_tokens)
    if options.pop("truncation", None):
        keep = _first(keep, options.pop("max_length", None), -1)
    side: Literal["left", "right"] = _first(options.pop("truncation_side", None), "right")
    refuse_options(options)
    if keep is None:
        return None
    return Truncation(max_tokens=None if keep == -1 else keep, side=side)
