"""vLLM's `/v1/score`, in each of its spellings."""

import time
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, NotRequired, TypedDict

from skipstone.errors import RequestError
from skipstone.pooling.requests import ScoreRequest, Task
from skipstone.pooling.worker import LoadedPooler
from skipstone.protocols.body import doc
from skipstone.protocols.pooling.base import (
    PoolingResult,
    PoolingUsage,
    VllmPoolingBody,
    pair_up,
    usage,
)
from skipstone.protocols.wire import Json


class Score(TypedDict):
    index: int
    object: Literal["score"]
    score: float


class ScoreReply(TypedDict):
    id: str
    object: Literal["list"]
    created: int
    model: str
    data: list[Score]
    usage: PoolingUsage
    warnings: NotRequired[list[str]]


class PairsBody(VllmPoolingBody, kw_only=True):
    """What scoring and reranking share."""

    instruction: Annotated[str | None, doc("For a reranker whose prompt takes one.")] = None
    use_activation: Annotated[
        bool | None, doc("True gives probabilities, and false a reranker's logits.")
    ] = None

    TASK: ClassVar[Task] = "score"
    SPELLINGS: ClassVar[Mapping[str, str]] = dict.fromkeys(
        ("activation", "softmax"), "use_activation"
    )

    @classmethod
    def translate(cls, fields: dict[str, Any]) -> dict[str, str]:
        spellings: dict[str, str] = {}
        for other, own in cls.SPELLINGS.items():
            if other not in fields:
                continue
            if own in fields:
                raise RequestError(
                    f"`{other}` is another name for `{spellings.get(own, own)}`. Send one.", other
                )
            fields[own], spellings[own] = fields.pop(other), other
        return spellings


class ScoreBody(PairsBody, kw_only=True):
    queries: Annotated[
        str | list[str], doc("One query, or one for each document. Also `text_1` or `data_1`.")
    ]
    documents: Annotated[str | list[str], doc("Also `text_2`, `data_2` or `items`.")]

    ID_PREFIX: ClassVar[str] = "score"
    SPELLINGS: ClassVar[Mapping[str, str]] = {
        **PairsBody.SPELLINGS,
        **dict.fromkeys(("text_1", "data_1"), "queries"),
        **dict.fromkeys(("text_2", "data_2", "items"), "documents"),
    }
    EXAMPLE: ClassVar[Mapping[str, Any]] = {
        "queries": "Did it rain?",
        "documents": ["Rain fell all night.", "The shop is shut."],
    }

    def to_request(self, model: LoadedPooler) -> ScoreRequest:
        for field in ("queries", "documents"):
            if getattr(self, field) == []:
                raise RequestError(f"`{field}` is empty. Send a text, or a list of texts.", field)
        return ScoreRequest(
            pairs=pair_up("documents", _listed(self.queries), _listed(self.documents)),
            instruction=self.instruction,
            activation=self.use_activation,
            truncation=self.truncation(model),
        )

    def reply(self, result: PoolingResult) -> Json:
        reply: ScoreReply = {
            "id": result.id,
            "object": "list",
            "created": int(time.time()),
            "model": result.model,
            "data": [
                {"index": index, "object": "score", "score": score}
                for index, score in enumerate(result.values.tolist())
            ],
            "usage": usage(result),
        }
        return self.with_warnings(reply)


def _listed(texts: str | list[str]) -> list[str]:
    return [texts] if isinstance(texts, str) else texts
