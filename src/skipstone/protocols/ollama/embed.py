"""The bodies of `/api/embed`, and of `/api/embeddings`, which it replaced."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, NotRequired, TypedDict

from skipstone.pooling.requests import EmbedRequest, Task, Truncation
from skipstone.pooling.worker import LoadedPooler
from skipstone.protocols.body import doc
from skipstone.protocols.ollama.keep_alive import KeepAlive
from skipstone.protocols.ollama.options import Options
from skipstone.protocols.pooling.base import PoolingBody, PoolingResult, check_count
from skipstone.protocols.pooling.vectors import as_numbers
from skipstone.protocols.wire import Json


class OllamaEmbedReply(TypedDict):
    model: str
    embeddings: list[list[float]]
    total_duration: int
    load_duration: int
    prompt_eval_count: int
    warnings: NotRequired[list[str]]


class LegacyEmbedReply(TypedDict):
    embedding: list[float]
    warnings: NotRequired[list[str]]


class OllamaPoolingBody(PoolingBody, kw_only=True):
    """A request with no text only loads its model."""

    options: Annotated[dict[str, Any] | None, doc("Only `num_ctx` has a bearing.")] = None
    keep_alive: KeepAlive = None

    TASK: ClassVar[Task] = "embed"
    ID_PREFIX: ClassVar[str] = "ollama"


class OllamaEmbedBody(OllamaPoolingBody, kw_only=True):
    input: Annotated[str | list[str], doc("A text, or a list of texts.")] = ""
    truncate: Annotated[bool, doc("Cut a text that is too long for the model.")] = True
    dimensions: Annotated[int, doc("Keep at most this many of each vector's numbers.")] = 0

    EXAMPLE: ClassVar[Mapping[str, Any]] = {"input": ["Rain fell all night.", "It was wet."]}

    def field_names(self) -> Mapping[str, str]:
        return {"texts": "input", "truncation": "options.num_ctx"}

    def to_request(self, model: LoadedPooler) -> EmbedRequest:
        texts = self.input if isinstance(self.input, list) else [self.input] if self.input else []
        check_count("input", len(texts))
        num_ctx = Options.read(self.options or {}, []).num_ctx  # No sampler has a bearing here.
        limit = num_ctx if 0 < num_ctx < model.max_model_len else None
        return EmbedRequest(
            texts=texts,
            dimensions=self.dimensions if 0 < self.dimensions < model.info.width else None,
            normalize=True,
            truncation=Truncation(max_tokens=limit) if self.truncate else None,
        )

    def reply(self, result: PoolingResult) -> Json:
        reply: OllamaEmbedReply = {
            "model": self.model or result.model,
            "embeddings": as_numbers(result.values),
            "total_duration": round(result.total_s * 1e9),
            "load_duration": round(result.load_s * 1e9),
            "prompt_eval_count": result.tokens,
        }
        return self.with_warnings(reply)


class LegacyEmbedBody(OllamaPoolingBody, kw_only=True):
    prompt: Annotated[str, doc("One text.")] = ""

    EXAMPLE: ClassVar[Mapping[str, Any]] = {"prompt": "Rain fell all night."}

    def field_names(self) -> Mapping[str, str]:
        return {"texts": "prompt"}

    def how_to_truncate(self) -> str:
        return "For that, use /api/embed."

    def to_request(self, model: LoadedPooler) -> EmbedRequest:
        return EmbedRequest(texts=[self.prompt] if self.prompt else [])

    def reply(self, result: PoolingResult) -> Json:
        return self.with_warnings(LegacyEmbedReply(embedding=result.values.ravel().tolist()))
