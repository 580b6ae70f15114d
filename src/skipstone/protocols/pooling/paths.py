"""The routes for embedders and rerankers that a batch file may name, each with its body."""

from skipstone.protocols.pooling.base import PoolingBody
from skipstone.protocols.pooling.embeddings import EmbeddingsBody
from skipstone.protocols.pooling.rerank import RerankBody
from skipstone.protocols.pooling.score import ScoreBody
from skipstone.protocols.pooling.tei import EitherRerankBody

BODIES: dict[str, type[PoolingBody]] = {
    "/v1/embeddings": EmbeddingsBody,
    "/embeddings": EmbeddingsBody,
    "/v1/rerank": RerankBody,
    "/v2/rerank": RerankBody,
    "/rerank": EitherRerankBody,
    "/v1/score": ScoreBody,
    "/score": ScoreBody,
}
