"""What a protocol provides for each route that embeds or scores: a body that renders its reply."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, TypedDict

from skipstone.backends.protocol import Floats
from skipstone.errors import RequestError
from skipstone.frontend.errors import rename_fields
from skipstone.pooling.base import PoolingJob
from skipstone.pooling.requests import EmbedRequest, ScoreRequest, Task, Truncation
from skipstone.pooling.tokenizing import TextTooLongError
from skipstone.pooling.worker import LoadedPooler
from skipstone.protocols.body import Body, doc
from skipstone.protocols.errors import ApiError
from skipstone.protocols.wire import Json

MAX_TEXTS = 16_384  # Or pairs, in one request. OpenAI takes 2,048.
# A query is repeated in each of its pairs, so the limit on a body's size does not bound them.
MAX_PAIR_CHARS = 32_000_000


@dataclass(frozen=True, kw_only=True)
class PoolingResult:
    model: str
    id: str
    values: Floats  # [texts, dimensions], or [pairs].
    tokens: int
    total_s: float = 0.0  # Since the request arrived.
    load_s: float = 0.0  # The part of that before its model was ready.


class PoolingUsage(TypedDict):
    prompt_tokens: int
    total_tokens: int


class PoolingBody(Body, kw_only=True):
    """The JSON body of a request that embeds or scores."""

    model: Annotated[
        str | None, doc("A name from `/v1/models`; by default, the first that has this route.")
    ] = None

    TASK: ClassVar[Task]
    ID_PREFIX: ClassVar[str]  # Of a reply's id.

    def to_request(self, model: LoadedPooler) -> EmbedRequest | ScoreRequest:
        """Runs off the event loop. Raises a RequestError for what the protocol forbids."""
        raise NotImplementedError

    def field_names(self) -> Mapping[str, str]:
        """This body's name for each field of that request, for error messages."""
        return {}

    def how_to_truncate(self) -> str:
        """The last sentence of the error for a text that is too long."""
        return "For that, set `truncate` to true."

    def reply(self, result: PoolingResult) -> Json | list[Any]:
        """For msgspec to encode. With many vectors this is slow, and belongs off an event loop."""
        raise NotImplementedError

    def prepare(self, model: LoadedPooler) -> PoolingJob:
        """Check and tokenize the texts. This is slow, and belongs off an event loop."""
        try:
            with rename_fields(self.spellings), rename_fields(self.field_names()):
                return model.prepare(self.to_request(model))
        except TextTooLongError as error:
            message = f"{error} {self.how_to_truncate()}"
            code = "context_length_exceeded"
            raise ApiError(400, message, param=error.param, code=code) from None

    def with_warnings(self, reply: Mapping[str, Any]) -> Json:
        return {**reply, "warnings": self.warnings} if self.warnings else {**reply}


class VllmPoolingBody(PoolingBody, kw_only=True):
    """The fields that vLLM adds to each of these routes."""

    truncate_prompt_tokens: Annotated[
        int | None, doc("Cut a longer input to this many tokens; -1 is the model's length.")
    ] = None
    truncation_side: Annotated[Literal["left", "right"], doc("The end that is cut off.")] = "right"

    IGNORED: ClassVar[frozenset[str]] = frozenset({"priority", "request_id", "user"})

    def field_names(self) -> Mapping[str, str]:
        return {"texts": "input", "pairs": "documents", "truncation": "truncate_prompt_tokens"}

    def how_to_truncate(self) -> str:
        return "For that, set `truncate_prompt_tokens` to -1."

    def truncation(self, model: LoadedPooler) -> Truncation | None:
        if (tokens := self.truncate_prompt_tokens) is None:
            return None
        if tokens < 1 and tokens != -1:
            raise RequestError(
                "`truncate_prompt_tokens` must be above 0, or -1 for the model's length.",
                "truncate_prompt_tokens",
            )
        limit = None if tokens == -1 else min(tokens, model.max_model_len)
        return Truncation(max_tokens=limit, side=self.truncation_side)


def usage(result: PoolingResult) -> PoolingUsage:
    return {"prompt_tokens": result.tokens, "total_tokens": result.tokens}


def check_count(field: str, count: int) -> None:
    if count > MAX_TEXTS:
        raise RequestError(
            f"`{field}` has {count:,} texts, and a request may have {MAX_TEXTS:,}. Split it.", field
        )


def pair_up(field: str, queries: list[str], documents: list[str]) -> list[tuple[str, str]]:
    """One query with every document, or else each query with its own."""
    check_count(field, len(documents))
    if len(queries) == 1:
        queries = queries * len(documents)
    if len(queries) != len(documents):
        raise RequestError(
            f"The request has {len(queries):,} queries, and `{field}` has {len(documents):,} "
            "texts. Send one query, or one for each text.",
            field,
        )
    if (chars := sum(map(len, queries)) + sum(map(len, documents))) > MAX_PAIR_CHARS:
        raise RequestError(
            f"The pairs come to {chars:,} characters, with the query counted in each, and a "
            f"request may have {MAX_PAIR_CHARS:,}. Shorten the query, or split `{field}`.",
            field,
        )
    return list(zip(queries, documents, strict=True))
