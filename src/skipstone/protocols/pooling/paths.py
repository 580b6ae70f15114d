"""The body of each path that follows OpenAI or vLLM, which are those that a batch file may name."""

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
