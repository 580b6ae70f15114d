"""The routes that embed and score. protocols/pooling has their bodies and replies."""

from starlette.requests import Request
from starlette.responses import Response

from skipstone.protocols.pooling import tei
from skipstone.protocols.pooling.base import PoolingBody
from skipstone.protocols.pooling.embeddings import EmbeddingsBody, EmbeddingsReply
from skipstone.protocols.pooling.rerank import RerankBody, RerankReply
from skipstone.protocols.pooling.score import ScoreBody, ScoreReply
from skipstone.server.embed import answer_with_pooler
from skipstone.server.http.body import read_body
from skipstone.server.http.routing import Endpoint


async def create_embeddings(http: Request) -> Response:
    """Give a vector for each text.

    A text that is too long for the model is an error, unless `truncate_prompt_tokens` is set.
    """
    return await _answer(http, EmbeddingsBody)


async def rerank(http: Request) -> Response:
    """Sort documents by their relevance to a query, as Jina's and Cohere's APIs do.

    A reranker's `relevance_score` is from 0 to 1. An embedder's is the cosine of the two vectors.
    """
    return await _answer(http, RerankBody)


async def rerank_in_either_form(http: Request) -> Response:
    """Rerank as `/v1/rerank` does, or in the form of Text Embeddings Inference.

    With `texts` in place of `documents`, the reply is a bare list of `index` and `score`.
    """
    return await _answer(http, tei.EitherRerankBody)


async def score(http: Request) -> Response:
    """Score pairs of texts, in their order: with a reranker, or by an embedder's cosine."""
    return await _answer(http, ScoreBody)


async def tei_embed(http: Request) -> Response:
    """Give a bare list of vectors, as Text Embeddings Inference does.

    A failure is an object with the message as `error`, and an `error_type`.
    """
    return await _answer(http, tei.TeiEmbedBody)


async def _answer(http: Request, kind: type[PoolingBody]) -> Response:
    return await answer_with_pooler(http, await read_body(http, kind))


ROUTES = [
    Endpoint("/v1/embeddings", create_embeddings, EmbeddingsBody, EmbeddingsReply),
    Endpoint("/embeddings", create_embeddings, EmbeddingsBody, EmbeddingsReply, name="embeddings"),
    Endpoint("/embed", tei_embed, tei.TeiEmbedBody, list[list[float]], error_format=tei.error_body),
    Endpoint("/v1/rerank", rerank, RerankBody, RerankReply),
    Endpoint("/v2/rerank", rerank, RerankBody, RerankReply, name="rerank_v2"),
    Endpoint("/rerank", rerank_in_either_form, tei.EitherRerankBody, RerankReply | list[tei.Rank]),
    Endpoint("/v1/score", score, ScoreBody, ScoreReply),
    Endpoint("/score", score, ScoreBody, ScoreReply, name="score_unversioned"),
]
