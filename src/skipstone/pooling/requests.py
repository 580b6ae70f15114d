"""What is asked of a pooling model, in no protocol's terms."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from skipstone.load_options import Task as Task

Text: TypeAlias = str | Sequence[int]


@dataclass(frozen=True, kw_only=True)
class Truncation:
    """Allows a text that is too long to be cut. Its special tokens are kept."""

    max_tokens: int | None = None  # None is the model's own length.
    side: Literal["left", "right"] = "right"  # The end that is cut off.


@dataclass(frozen=True, kw_only=True)
class EmbedRequest:
    """Gives a vector for each text."""

    texts: Sequence[Text]  # Token ids are taken as they are, with no prompt or special token.
    prompt: str | None = None  # Goes before each text. None is the model's default, if it has one.
    prompt_name: str | None = None  # One of the model's own prompts, such as "query".
    dimensions: int | None = None  # Keep this many, before any normalizing.
    normalize: bool | None = None  # None is what the model's files say.
    add_special_tokens: bool = True
    truncation: Truncation | None = None


@dataclass(frozen=True, kw_only=True)
class ScoreRequest:
    """Gives a score for each pair: a reranker's, or the cosine of an embedder's two vectors."""

    pairs: Sequence[tuple[str, str]]  # A query and a document.
    instruction: str | None = None  # For a reranker whose prompt has a place for one.
    # True gives probabilities and False logits. None is what the model's files say.
    activation: bool | None = None
    truncation: Truncation | None = None
