"""OpenAI's `/v1/embeddings`, with vLLM's extra fields."""

import time
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, NotRequired, TypedDict

from skipstone.errors import RequestError
from skipstone.pooling.requests import EmbedRequest, Task, Text
from skipstone.pooling.worker import LoadedPooler
from skipstone.protocols.body import doc
from skipstone.protocols.pooling import vectors
from skipstone.protocols.pooling.base import PoolingResult, PoolingUsage, VllmPoolingBody, usage
from skipstone.protocols.wire import Json
from skipstone.text.tokenizer import Tokenizer


class Embedding(TypedDict):
    index: int
    object: Literal["embedding"]
    embedding: list[float] | str


class EmbeddingsReply(TypedDict):
    id: str
    object: Literal["list"]
    created: int
    model: str
    data: list[Embedding]
    usage: PoolingUsage
    warnings: NotRequired[list[str]]


class EmbeddingsBody(VllmPoolingBody, kw_only=True):
    input: Annotated[vectors.Inputs, doc("A text, its token ids, or a list of either.")]
    encoding_format: Annotated[
        Literal["float", "base64"], doc("A list of numbers, or their bytes in base64.")
    ] = "float"
    embed_dtype: Annotated[vectors.EmbedDtype, doc("The numbers' type, in base64.")] = "float32"
    endianness: Annotated[
        Literal["native", "little", "big"], doc("Their byte order; native is little.")
    ] = "native"
    dimensions: Annotated[int | None, doc("Keep this many of each vector's numbers.")] = None
    normalize: Annotated[
        bool | None, doc("Scale to length 1; by default, if the model's files do.")
    ] = None
    add_special_tokens: Annotated[bool, doc("Let the tokenizer add [CLS] and the like.")] = True
    prompt_name: Annotated[str | None, doc("One of the model's prompts, such as `query`.")] = None
    prompt: Annotated[str | None, doc("Or a text to put before each input.")] = None

    TASK: ClassVar[Task] = "embed"
    ID_PREFIX: ClassVar[str] = "embd"
    UNSUPPORTED: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "messages": (),
        "mm_processor_kwargs": ({},),
    }
    EXAMPLE: ClassVar[Mapping[str, Any]] = {"input": ["Rain fell all night.", "It was wet."]}

    @classmethod
    def translate(cls, fields: dict[str, Any]) -> dict[str, str]:
        if "use_activation" not in fields:
            return {}
        fields["normalize"] = fields.pop("use_activation")  # vLLM's newer name.
        return {"normalize": "use_activation"}

    def to_request(self, model: LoadedPooler) -> EmbedRequest:
        texts = vectors.read_inputs("input", self.input)
        _check_own_ids(texts, model.tokenizer, self.add_special_tokens)
        return EmbedRequest(
            texts=texts,
            prompt=self.prompt,
            prompt_name=self.prompt_name,
            dimensions=self.dimensions,
            normalize=self.normalize,
            add_special_tokens=self.add_special_tokens,
            truncation=self.truncation(model),
        )

    def reply(self, result: PoolingResult) -> Json:
        if self.encoding_format == "base64":
            encoded = vectors.as_base64(result.values, self.embed_dtype, self.endianness == "big")
        else:
            encoded = vectors.as_numbers(result.values)
        reply: EmbeddingsReply = {
            "id": result.id,
            "object": "list",
            "created": int(time.time()),
            "model": result.model,
            "data": [
                {"index": index, "object": "embedding", "embedding": vector}
                for index, vector in enumerate(encoded)
            ],
            "usage": usage(result),
        }
        return self.with_warnings(reply)


def _check_own_ids(texts: Sequence[Text], tokenizer: Tokenizer, needs_special: bool) -> None:
    """Another tokenizer's ids would give vectors that look fine and mean nothing."""
    given = [(index, [*ids]) for index, ids in enumerate(texts) if not isinstance(ids, str) and ids]
    if not given:
        return
    around = tokenizer.with_special_tokens([-1]) if needs_special else [-1]
    before, after = around[: around.index(-1)], around[around.index(-1) + 1 :]
    for index, ids in given:
        if not 0 <= min(ids) <= max(ids) < tokenizer.vocab_size:
            fault, remedy = f"has an id outside 0 to {tokenizer.vocab_size - 1}", ""
        elif ids[: len(before)] != before or ids[len(ids) - len(after) :] != after:
            fault = "lacks the special tokens that go round every text"
            remedy = " To embed such ids as they are, set `add_special_tokens` to false."
        else:
            continue
        raise RequestError(
            f"`input[{index}]` {fault}, so its ids seem to be another tokenizer's. Send text. "
            "LangChain's OpenAIEmbeddings sends tiktoken's ids unless it is given "
            f"check_embedding_ctx_length=False.{remedy}",
            "input",
        )
