"""The plain data that crosses the engine's boundary: requests go in and events come out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

Quantization: TypeAlias = Literal["q8", "none"]
FinishReason: TypeAlias = Literal["stop", "length"]

# Told of slow start-up work as (stage, done, total), such as ("Packing", 12, 130).
Progress: TypeAlias = Callable[[str, int, int], None]


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to continue a prompt. `None` in a sampling field means the model's own default."""

    max_tokens: int | None = None  # None runs until the model stops or the context is full.
    min_tokens: int = 0
    n: int = 1
    temperature: float | None = None  # 0 is greedy.
    top_k: int | None = None  # 0 or -1 is off.
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    allowed_token_ids: Sequence[int] | None = None
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None  # How many alternatives to list beside each generated token.
    prompt_logprobs: int | None = None  # The same for the prompt's tokens.
    bad_words: Sequence[str] = ()
    best_of: int | None = None  # Sample this many, and keep the `n` with the highest scores.
    beam_width: int | None = None  # Search with this many beams instead of sampling.
    length_penalty: float = 1.0  # A score is the summed logprobs over the length to this power.
    early_stopping: bool | Literal["never"] = False  # When a beam search ends, as in transformers.


@dataclass(frozen=True, kw_only=True)
class Probe:
    """What a request wants to see of the model's work on its prompt."""

    layers: tuple[int, ...] = ()  # The residual stream entering these, for every prompt token.
    logits: bool = False  # The raw logits after the last prompt token.


@dataclass(frozen=True, kw_only=True)
class Thinking:
    """How a reply marks its reasoning. A constraint starts after that ends."""

    opening: str
    closing: str
    opened: bool = False  # Whether the prompt has opened it already.
    budget: int | None = None  # After this many tokens of reasoning, the closing is forced.
    # For a budget: the tokens that finish `closing`, by how many of its bytes are already written.
    endings: tuple[tuple[int, ...], ...] = ()


@dataclass(frozen=True, kw_only=True)
class Markup:
    """What the engine must know of a reply's markers."""

    shown_ids: frozenset[int] = frozenset()  # Special tokens that stay in the text.
    thinking: Thinking | None = None


@dataclass(frozen=True, kw_only=True)
class Request:
    id: str  # Unique among an engine's requests in flight.
    prompt: Sequence[int]
    params: SamplingParams
    cache_salt: str | None = None  # Requests with different salts share no cached prefix.
    priority: int = 0  # Lower goes first.
    probe: Probe | None = None
    markup: Markup | None = None
    # Runs of tokens that the reply may not complete. Checking sets them, from `bad_words`.
    banned: Sequence[tuple[int, ...]] = ()


@dataclass(frozen=True)
class TokenLogprob:
    """A token's log-probability under the raw logits, before bias, penalties and temperature."""

    token_id: int
    logprob: float  # Always finite.
    rank: int  # 1 is the likeliest token.
    top: tuple[tuple[int, float], ...] = ()  # The likeliest (token id, logprob) pairs, best first.


@dataclass(frozen=True, kw_only=True)
class Usage:
    """What a whole request cost, over all of its choices."""

    prompt_tokens: int  # Includes the cached ones.
    cached_tokens: int
    completion_tokens: int
    queue_s: float  # From submission to the request's first pass.
    prefill_s: float  # From there to its first token.
    decode_s: float  # From its first token to its last.


@dataclass(frozen=True, kw_only=True)
class Delta:
    """What one step added to one choice. Text may lag its tokens, and is never taken back."""

    index: int
    text: str
    token_ids: tuple[int, ...]
    logprobs: tuple[TokenLogprob, ...] | None = None  # One for each of `token_ids`.
    # On each choice's first delta only: one for each prompt token, and None for the first.
    prompt_logprobs: tuple[TokenLogprob | None, ...] | None = None
    finish_reason: FinishReason | None = None  # On each choice's last delta only.
    stop_reason: str | int | None = None  # The stop string or id that the request named.
    usage: Usage | None = None  # On the request's very last delta only.


@dataclass(frozen=True, kw_only=True)
class Choice:
    """One finished continuation: its deltas, folded."""

    index: int
    text: str
    token_ids: tuple[int, ...]
    logprobs: tuple[TokenLogprob, ...] | None
    finish_reason: FinishReason
    stop_reason: str | int | None


@dataclass(frozen=True, kw_only=True)
class Completion:
    """A finished request."""

    prompt_token_ids: tuple[int, ...]
    prompt_logprobs: tuple[TokenLogprob | None, ...] | None
    choices: tuple[Choice, ...]
    usage: Usage

    @property
    def text(self) -> str:
        """The text of the first choice."""
        return self.choices[0].text
