"""The contract between a pooling model and the worker that batches requests for it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeAlias

from skipstone.backends.protocol import Floats
from skipstone.pooling.requests import EmbedRequest, ScoreRequest, Task
from skipstone.text.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class TokenizedText:
    """One sequence for the model: a text, or a pair of them."""

    token_ids: Sequence[int]
    token_types: Sequence[int] | None = None  # None is all 0.
    pool_from: int = 0  # The tokens before this are a prompt that pooling leaves out.
    shared_tokens: int = 0  # Other texts may start with these too: a prompt, or a query.


@dataclass(frozen=True, kw_only=True)
class PoolingJob:
    """A request that has been checked and tokenized."""

    texts: Sequence[TokenizedText]
    # From the model's rows for `texts` to the answer: [texts, dimensions], or [pairs].
    finish: Callable[[Floats], Floats]
    # If pairs are scored by their cosines: where in `texts` each one's query and document are.
    pair_rows: Sequence[tuple[int, ...]] = ()

    @property
    def num_tokens(self) -> int:
        return sum(len(text.token_ids) for text in self.texts)


@dataclass(frozen=True, kw_only=True)
class PoolingInfo:
    """A pooling model's facts, fixed once it is loaded."""

    task: Task  # What it was made for. An embedder can also score.
    max_model_len: int
    width: int  # Of a row that `run` gives: an embedding's dimensions, or a reranker's logits.
    prompt_names: tuple[str, ...]
    quantization: str
    isa: str
    threads: int
    weight_bytes: int
    multiply_adds: int  # For each token, less attention's.


class Slice(NamedTuple):
    """How much of a long pass to run before the next pause, by whichever measure suits."""

    seconds: float
    tokens: int


# Lets other models have the cores. It raises if the pass is no longer wanted.
Pause: TypeAlias = Callable[[], Slice]


class Pooler(ABC):
    """A loaded embedder or reranker. A text's row has the same bits in any batch."""

    info: PoolingInfo
    tokenizer: Tokenizer
    folder: Path

    @abstractmethod
    def prepare(self, request: EmbedRequest | ScoreRequest) -> PoolingJob:
        """Raises every RequestError that running it would. Any thread may call it."""

    @abstractmethod
    def run(self, texts: Sequence[TokenizedText], pause: Pause | None = None) -> Floats:
        """One pass, which gives a row for each text. One thread at a time may call it.

        With `pause`, it runs in slices, and calls that before each.
        """

    def ops_started(self) -> int:
        """A count that rises while a pass makes progress. Any thread may call it."""
        return 0

    @abstractmethod
    def close(self) -> None:
        """Stop the threads and release the memory."""
