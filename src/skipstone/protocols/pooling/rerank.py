"""`/v1/rerank`, as Jina, Cohere and vLLM have it."""

from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, ClassVar, NotRequired, TypedDict

import numpy as np

from skipstone.errors import RequestError
from skipstone.pooling.requests import ScoreRequest, Truncation
from skipstone.pooling.worker import LoadedPooler
from skipstone.protocols.body import doc
from skipstone.protocols.pooling.base import (
    PoolingResult,
    PoolingUsage,
    check_count,
    pair_up,
    usage,
)
from skipstone.protocols.pooling.score import PairsBody
from skipstone.protocols.wire import Json
from skipstone.text.tokenizer import Tokenizer

# Only so much of a document is tokenized to cut it, since that takes 100 times its size in memory.
_MAX_CHARS_PER_TOKEN, _MIN_READ_CHARS = 32, 2**14


class RerankDocument(TypedDict):
    text: str


class RerankResult(TypedDict):
    index: int
    relevance_score: float
    document: NotRequired[RerankDocument]


class RerankReply(TypedDict):
    id: str
    model: str
    usage: PoolingUsage
    results: list[RerankResult]
    warnings: NotRequired[list[str]]


class RerankBody(PairsBody, kw_only=True):
    query: Annotated[str, doc("What the documents are ranked for.")]
    documents: Annotated[
        str | list[str | RerankDocument], doc("Texts, or objects that have a `text`.")
    ]
    top_n: Annotated[int, doc("How many of the best to return; 0 is all.")] = 0
    return_documents: Annotated[bool, doc("Give each result's text.")] = True
    max_tokens_per_doc: Annotated[
        int | None, doc("Cut each document to this length, and further if its pair needs that.")
    ] = None

    ID_PREFIX: ClassVar[str] = "rerank"
    UNSUPPORTED: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "max_chunks_per_doc": (),
        "rank_fields": (["text"],),
        "return_embeddings": (False,),
    }
    EXAMPLE: ClassVar[Mapping[str, Any]] = {
        "query": "Did it rain?",
        "documents": ["The shop is shut.", "Rain fell all night."],
    }

    @cached_property
    def texts(self) -> list[str]:
        documents = [self.documents] if isinstance(self.documents, str) else self.documents
        check_count("documents", len(documents))
        return [each if isinstance(each, str) else each["text"] for each in documents]

    def to_request(self, model: LoadedPooler) -> ScoreRequest:
        for field in ("top_n", "max_tokens_per_doc"):
            if (getattr(self, field) or 0) < 0:
                raise RequestError(f"`{field}` is negative. Raise it, or leave it out.", field)
        texts, truncation = self.texts, self.truncation(model)
        if limit := self.max_tokens_per_doc:
            if limit < model.max_model_len:
                texts = [_cut(model.tokenizer, text, limit) for text in texts]
            truncation = truncation or Truncation()
        # Clients put thresholds on a relevance from 0 to 1, even if the model's files give logits.
        default = True if model.info.task == "score" else None
        return ScoreRequest(
            pairs=pair_up("documents", [self.query], texts),
            instruction=self.instruction,
            activation=default if self.use_activation is None else self.use_activation,
            truncation=truncation,
        )

    def ranking(self, result: PoolingResult) -> list[tuple[int, float]]:
        """Each document's index and score, best first. Equal ones keep their order."""
        best = np.argsort(-result.values, kind="stable")[: self.top_n or None]
        return list(zip(best.tolist(), result.values[best].tolist(), strict=True))

    def reply(self, result: PoolingResult) -> Json | list[Any]:
        results: list[RerankResult] = []
        for index, score in self.ranking(result):
            results.append({"index": index, "relevance_score": score})
            if self.return_documents:
                results[-1]["document"] = {"text": self.texts[index]}
        reply = RerankReply(id=result.id, model=result.model, usage=usage(result), results=results)
        return self.with_warnings(reply)


def _cut(tokenizer: Tokenizer, text: str, limit: int) -> str:
    if len(text.encode()) < limit:  # A token has a byte or more, but for a leading space.
        return text
    text = text[: _MAX_CHARS_PER_TOKEN * limit + _MIN_READ_CHARS]
    ids = tokenizer.encode(text, add_special_tokens=False)
    return text if len(ids) <= limit else tokenizer.decode(ids[:limit])
