"""`/embed` and `/rerank`, as Hugging Face's Text Embeddings Inference (TEI) has them."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, NotRequired, TypedDict

from skipstone.pooling.requests import EmbedRequest, Task, Truncation
from skipstone.pooling.worker import LoadedPooler
from skipstone.protocols.body import doc
from skipstone.protocols.errors import ApiError
from skipstone.protocols.pooling import vectors
from skipstone.protocols.pooling.base import PoolingBody, PoolingResult
from skipstone.protocols.pooling.rerank import RerankBody
from skipstone.protocols.wire import Json

Truncate = Annotated[bool, doc("Cut an input that is too long for the model.")]
Direction = Annotated[Literal["left", "right", "Left", "Right"], doc("The end that is cut off.")]


class Rank(TypedDict):
    index: int
    score: float
    text: NotRequired[str]


class TeiEmbedBody(PoolingBody, kw_only=True):
    inputs: Annotated[vectors.Inputs, doc("A text, its token ids, or a list of either.")]
    normalize: Annotated[bool, doc("Scale each vector to length 1.")] = True
    dimensions: Annotated[int | None, doc("Keep this many of each vector's numbers.")] = None
    prompt_name: Annotated[str | None, doc("One of the model's prompts, such as `query`.")] = None
    truncate: Truncate = False
    truncation_direction: Direction = "right"

    TASK: ClassVar[Task] = "embed"
    ID_PREFIX: ClassVar[str] = "embd"
    EXAMPLE: ClassVar[Mapping[str, Any]] = {"inputs": ["Rain fell all night.", "It was wet."]}

    def field_names(self) -> Mapping[str, str]:
        return {"texts": "inputs"}

    def to_request(self, model: LoadedPooler) -> EmbedRequest:
        return EmbedRequest(
            texts=vectors.read_inputs("inputs", self.inputs),
            prompt_name=self.prompt_name,
            dimensions=self.dimensions,
            normalize=self.normalize,
            truncation=_truncation(self.truncation_direction) if self.truncate else None,
        )

    def reply(self, result: PoolingResult) -> list[Any]:
        return vectors.as_numbers(result.values)


class EitherRerankBody(RerankBody, kw_only=True):
    """TEI and vLLM both have `/rerank`. Only TEI calls the documents `texts`."""

    raw_scores: Annotated[bool, doc("With `texts`: give logits.")] = False
    return_text: Annotated[bool, doc("With `texts`: give each result's text.")] = False
    truncate: Truncate = False
    truncation_direction: Direction = "right"

    SPELLINGS: ClassVar[Mapping[str, str]] = {**RerankBody.SPELLINGS, "texts": "documents"}

    def __post_init__(self) -> None:
        if self.raw_scores:
            self.use_activation = False

    @property
    def _is_tei(self) -> bool:
        return "documents" in self.spellings

    def how_to_truncate(self) -> str:
        return PoolingBody.how_to_truncate(self) if self._is_tei else super().how_to_truncate()

    def truncation(self, model: LoadedPooler) -> Truncation | None:
        own = _truncation(self.truncation_direction) if self.truncate else None
        return super().truncation(model) or own

    def reply(self, result: PoolingResult) -> Json | list[Any]:
        if not self._is_tei:
            return super().reply(result)
        ranks = [Rank(index=index, score=score) for index, score in self.ranking(result)]
        for rank in ranks if self.return_text else ():
            rank["text"] = self.texts[rank["index"]]
        return ranks


def error_body(error: ApiError) -> Json:
    kind = "Backend" if error.status >= 500 else "Validation"
    return {"error": str(error), "error_type": "Overloaded" if error.status == 429 else kind}


def _truncation(direction: str) -> Truncation:
    return Truncation(side="left" if direction.lower() == "left" else "right")
