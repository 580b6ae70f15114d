"""A request in flight and its replies: how each one is sampled, and when it ends."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Self

from skipstone.backends.protocol import Draw, SamplingRule
from skipstone.engine.bad_words import BadWords
from skipstone.engine.masks import token_mask, without
from skipstone.engine.params import ending_ids
from skipstone.engine.scheduler import Track
from skipstone.text.detokenizer import Detokenizer
from skipstone.text.stops import StopMatcher
from skipstone.text.tokenizer import Tokenizer
from skipstone.types import Delta, FinishReason, Request, SamplingParams, TokenLogprob, Usage


class Offer(NamedTuple):
    """A token that a beam could take next."""

    token: int
    gain: float  # What it adds to the beam's total.
    logprob: TokenLogprob | None


class Job:
    """What the choices of a checked request share."""

    def __init__(
        self,
        request: Request,
        *,
        arrival: int,
        submitted_at: float,
        tokenizer: Tokenizer,
        vocab_size: int,
        eos_token_ids: frozenset[int],
    ) -> None:
        self.request = request
        self.params = params = request.params
        self.prompt_len = len(request.prompt)
        self.ending_ids = ending_ids(params, eos_token_ids)
        self.tokenizer = tokenizer
        self.vocab_size = vocab_size
        self.bad_words = BadWords(request.banned) if request.banned else None
        banned = self.bad_words.always if self.bad_words else []
        self.mask = token_mask(vocab_size, params.allowed_token_ids, banned)
        early = [*banned, *self.ending_ids] if params.min_tokens else ()
        self.early_mask = token_mask(vocab_size, params.allowed_token_ids, early)
        # Whether replies compete, and so hold their deltas until they are all in `finished`.
        self.ranked = bool(params.best_of or params.beam_width)
        self.finished: list[Reply] = []
        # Alternatives to score beside each sample, or None to score nothing.
        self.top = (params.logprobs or 0) if params.best_of else params.logprobs
        self.paused = False
        self.prompt_logprobs: list[TokenLogprob | None] = [None]
        self.cached_tokens = 0
        self.completion_tokens = 0
        self.submitted_at = submitted_at
        self.started_at: float | None = None
        self.first_token_at: float | None = None
        # The unfinished ones. The first computes the prompt, and the others fork from it.
        choices = 1 if params.beam_width else params.best_of or params.n
        self.replies = [Reply(self, arrival, index, tokenizer) for index in range(choices)]
        leader = self.replies[0]
        leader.tokens += request.prompt
        leader.seats = params.beam_width or choices
        leader.scored = params.prompt_logprobs is not None
        if leader.scored or (request.probe and request.probe.layers):
            leader.unread = 0

    def usage(self, now: float) -> Usage:
        assert self.started_at is not None
        assert self.first_token_at is not None
        return Usage(
            prompt_tokens=self.prompt_len,
            cached_tokens=self.cached_tokens,
            completion_tokens=self.completion_tokens,
            queue_s=self.started_at - self.submitted_at,
            prefill_s=self.first_token_at - self.started_at,
            decode_s=now - self.first_token_at,
        )


class Reply(Track):
    """One choice of a request."""

    def __init__(self, job: Job, arrival: int, index: int, tokenizer: Tokenizer) -> None:
        request, params = job.request, job.params
        super().__init__(
            rank=(request.priority, arrival, index), tokens=[], salt=request.cache_salt
        )
        self.job = job
        self.index = index
        self.generated = 0
        self.held: list[Delta] = []  # In a ranked job, as is the next.
        self.total = 0.0  # The sum of its tokens' logprobs.
        self.offers: Sequence[Offer] = ()  # A beam's, while it waits for the other beams'.
        self._rule = _sampling_rule(params, index)
        self._text = Detokenizer(tokenizer, request.prompt, params.skip_special_tokens)
        self._stops = StopMatcher(params.stop, include_stop=params.include_stop_str_in_output)

    def draw(self, row: int, history: Sequence[int]) -> Draw:
        """How to sample the token after `history` from `row` of the logits."""
        job = self.job
        early = len(history) - job.prompt_len < job.params.min_tokens
        mask = job.early_mask if early else job.mask
        if job.bad_words and (banned := job.bad_words.after(history, job.prompt_len)):
            mask = without(mask, job.vocab_size, banned)
        return Draw(row, self._rule, history, job.prompt_len, mask)

    def branch(self, index: int) -> Self:
        """A copy that can take other tokens than this one. The scheduler has yet to hear of it."""
        child = copy.copy(self)
        child.tokens, child.held, child.offers = self.tokens.copy(), self.held.copy(), ()
        child.index, child.rank = index, (*self.rank[:2], index)
        child.state, child.computed, child.started, child.seats = None, 0, False, 1
        tokenizer = self.job.tokenizer
        shared = {id(part): part for part in (tokenizer, tokenizer.special_tokens)}
        child._text, child._stops = copy.deepcopy((self._text, self._stops), shared)
        return child

    def push(self, token: int, logprob: TokenLogprob | None) -> Delta:
        """Take the next token through the stop rules."""
        job, params = self.job, self.job.params
        self.tokens.append(token)
        self.generated += 1
        job.completion_tokens += 1
        finish: FinishReason | None = None
        reason: str | int | None = None
        if token in job.ending_ids:
            finish, reason = "stop", token if token in params.stop_token_ids else None
            piece = self._text.push(token) if params.include_stop_str_in_output else ""
        else:
            finish = "length" if self.generated == params.max_tokens else None
            piece = self._text.push(token)
        if finish:
            piece += self._text.flush()
        text, stop = self._stops.push(piece, armed=self.generated > params.min_tokens)
        if stop is not None:
            finish, reason = "stop", stop
        elif finish:
            text += self._stops.flush()
        delta = Delta(
            index=self.index,
            text=text,
            token_ids=(token,),
            logprobs=None if logprob is None else (logprob,),
            finish_reason=finish,
            stop_reason=reason,
        )
        return self._opening(delta) if self.generated == 1 else delta

    def empty(self) -> Delta:
        """The whole of a reply that may have no tokens."""
        logprobs = None if self.job.params.logprobs is None else ()
        return self._opening(
            Delta(
                index=self.index, text="", token_ids=(), logprobs=logprobs, finish_reason="length"
            )
        )

    def _opening(self, delta: Delta) -> Delta:
        if self.job.params.prompt_logprobs is None:
            return delta
        return replace(delta, prompt_logprobs=tuple(self.job.prompt_logprobs))


def _sampling_rule(params: SamplingParams, choice: int) -> SamplingRule:
    # Checking left no field as None; the `or`s only say so to the type checker.
    return SamplingRule(
        logit_bias=params.logit_bias,
        repetition_penalty=params.repetition_penalty or 1.0,
        frequency_penalty=params.frequency_penalty,
        presence_penalty=params.presence_penalty,
        temperature=params.temperature or 0.0,
        min_p=params.min_p or 0.0,
        top_k=params.top_k or 0,
        top_p=params.top_p or 1.0,
        seed=params.seed or 0,
        choice=choice,
    )
