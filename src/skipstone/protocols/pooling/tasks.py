"""Which routes a model has, and the error for a request that is sent to another."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from skipstone.load_options import ModelTask
from skipstone.loaded import LoadedModel
from skipstone.pooling.worker import LoadedPooler
from skipstone.protocols.errors import ApiError

ServedModel: TypeAlias = LoadedModel | LoadedPooler

KINDS: dict[ModelTask, str] = {
    "generate": "a chat model",
    "embed": "an embedder",
    "score": "a reranker",
}
_ROUTES: dict[ModelTask, str] = {
    "generate": "/v1/chat/completions, /v1/completions, /v1/responses, /v1/messages and /api/chat",
    "embed": "/v1/embeddings, /api/embed and /embed",
    "score": "/v1/rerank and /v1/score",
}


class Kind(NamedTuple):
    task: ModelTask
    # A decoder that embeds or scores can often generate too. People read a causal reranker's
    # "yes" and "no" from a completion's log-probabilities.
    also_generates: bool = False


CHAT = Kind("generate")


def task_of(model: ServedModel) -> ModelTask:
    return model.info.task if isinstance(model, LoadedPooler) else "generate"


def able_tasks(wanted: ModelTask) -> Sequence[ModelTask]:
    """The kinds of model that can answer a route, best first. An embedder scores by cosine."""
    return ("score", "embed") if wanted == "score" else (wanted,)


def wrong_task(name: str, task: ModelTask, wanted: ModelTask, remedy: str) -> ApiError:
    return ApiError(
        400,
        f"The model {name[:200]!r} is {KINDS[task]}, so its routes are {_ROUTES[task]}. This route "
        f"needs {KINDS[wanted]}. {remedy}",
        param="model",
        code="wrong_model_task",
    )
