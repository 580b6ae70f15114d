"""A request in flight and its replies: how each one is sampled, and when it ends."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

from skipstone.backends.protocol import Draw, SamplingRule
from skipstone.engine.bad_words import BadWords
from skipstone.engine.continuation import ContinuationTokenizer
from skipstone.engine.history import Extended
from skipstone.engine.masks import ban_tokens, token_mask
from skipstone.engine.params import ending_ids
from skipstone.engine.scheduler import SequenceState
from skipstone.engine.tally import UsageCounters
from skipstone.text.detokenizer import Detokenizer
from skipstone.text.stops import StopMatcher
from skipstone.text.tokenizer import Tokenizer
from skipstone.types import (
    Delta,
    FinishReason,
    Request,
    SamplingParams,
    TokenLogprob,
    TokenTrace,
    Usage,
)


class Candidate(NamedTuple):
    """A token that a beam could take next."""

    token: int
    gain: float  # What it adds to the beam's total.
    logprob: TokenLogprob | None


class RequestState:
    """What the choices of a checked request share."""

    def __init__(
        self,
        request: Request,
        *,
        arrival: int,
        submitted_at: float,
        tokenizer: Tokenizer,
        speller: ContinuationTokenizer,
        vocab_size: int,
        eos_token_ids: frozenset[int],
    ) -> None:
        self.request = request
        self.params = params = request.params
        self.prompt_len = len(request.prompt)
        self.ending_ids = ending_ids(params, eos_token_ids)
        self.eos_token_ids = frozenset(token for token in eos_token_ids if token < vocab_size)
        self.arrival = arrival
        self.tokenizer = tokenizer
        self.speller = speller
        self.vocab_size = vocab_size
        self.bad_words = BadWords(request.banned) if request.banned else None
        banned = self.bad_words.always if self.bad_words else []
        self.mask = token_mask(vocab_size, params.allowed_token_ids, banned)
        early = [*banned, *self.ending_ids] if params.min_tokens else ()
        self.early_mask = token_mask(vocab_size, params.allowed_token_ids, early)
        # Whether replies compete, and so hold their deltas until they are all in `finished`.
        self.ranked = bool(params.best_of or params.beam_width)
        self.finished: list[ChoiceState] = []
        # Alternatives to score beside each sample, or None to score nothing.
        wishes = (params.logprobs, params.trace, 0 if params.best_of else None)
        self.top = max((wish for wish in wishes if wish is not None), default=None)
        self.paused = False
        self.prompt_logprobs: list[TokenLogprob | None] = [None]
        self.prompt_trace: Sequence[TokenTrace] = ()  # Made once, for all the choices.
        self.cached_tokens = 0
        self.completion_tokens = 0
        self.tally = UsageCounters()
        self.submitted_at = submitted_at
        self.started_at: float | None = None
        self.first_token_at: float | None = None
        self.replies: list[ChoiceState] = []  # The unfinished ones.

    def start(self, make_reply: "Callable[[int], ChoiceState]") -> None:
        """Make the replies. The first computes the prompt, and the others fork from it."""
        request, params = self.request, self.params
        choices = 1 if params.beam_width else params.best_of or params.n
        self.replies = [make_reply(index) for index in range(choices)]
        leader = self.replies[0]
        leader.tokens += request.prompt
        leader.seats = params.beam_width or choices
        leader.scored = params.prompt_logprobs is not None
        if leader.scored or (request.probe and request.probe.layers):
            leader.unread = 0

    def usage(self, now: float) -> Usage:
        assert self.started_at is not None
        assert self.first_token_at is not None
        tally = self.tally
        return Usage(
            prompt_tokens=self.prompt_len,
            cached_tokens=self.cached_tokens,
            completion_tokens=self.completion_tokens,
            queue_s=self.started_at - self.submitted_at,
            prefill_s=self.first_token_at - self.started_at,
            decode_s=now - self.first_token_at,
            forward_passes=self.completion_tokens + tally.backtracked - tally.saved - tally.forced,
            cached_output_tokens=tally.saved,
            ff_tokens=tally.forced if self.request.grammar or tally.forced else None,
            draft_tokens=tally.drafted,
            accepted_tokens=tally.accepted,
            round_trips=1,
            total_latency_ms=(now - self.submitted_at) * 1000,
            ttft_ms=(self.first_token_at - self.submitted_at) * 1000,
            ttfm_ms=((tally.first_mask_at or self.submitted_at) - self.submitted_at) * 1000,
            mask_times_ms=tuple(tally.mask_times_ms),
            mask_overheads_ms=tuple(tally.mask_overheads_ms),
        )


class ChoiceState(SequenceState):
    """One choice of a request."""

    def __init__(self, job: RequestState, index: int) -> None:
        request, params = job.request, job.params
        super().__init__(
            rank=(request.priority, job.arrival, index), tokens=[], salt=request.cache_salt
        )
        self.job = job
        self.index = index
        # Whether, once it has begun, a pass owes it nothing but tokens.
        self.plain = job.top is None and not (params.beam_width or request.probe)
        self.generated = 0  # Tokens that have been shown.
        self.held: list[Delta] = []  # In a ranked job, as is the next.
        self.total = 0.0  # The sum of its tokens' logprobs.
        self.offers: Sequence[Candidate] = ()  # A beam's, while it waits for the other beams'.
        self._rule = _sampling_rule(params, index)
        shown = request.markup.shown_ids if request.markup else frozenset()
        self._text = Detokenizer(job.tokenizer, request.prompt, params.skip_special_tokens, shown)
        self._repeated = 0  # Characters still to come that only restore a healed prompt's end.
        self._stops = StopMatcher(params.stop, include_stop=params.include_stop_str_in_output)

    @property
    def room(self) -> int:
        """How many more guesses could still save a pass."""
        return max(0, (self.job.params.max_tokens or 0) - self.generated - len(self.draft) - 1)

    def propose(self, guesses: Sequence[int]) -> None:
        """Add to `draft` those of the guesses that may be worth a row.

        They follow `tokens`, `forced` and `draft`. Any end may be cut off `draft` afterwards.
        """
        self.draft = [*self.draft, *guesses[: self.room]]

    def next_draw(self, row: int) -> Draw:
        """How the token after `draft` would be sampled."""
        return self.draw(row, Extended(self.tokens, self.draft))

    def draw(self, row: int, history: Sequence[int]) -> Draw:
        """How to sample the token after `history` from `row` of the logits."""
        job = self.job
        early = len(history) - job.prompt_len < job.params.min_tokens
        mask = job.early_mask if early else job.mask
        if job.bad_words and (banned := job.bad_words.after(history, job.prompt_len)):
            mask = ban_tokens(mask, job.vocab_size, banned)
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
        self.tokens.append(token)
        return self.show(token, logprob)

    def show(
        self, token: int, logprob: TokenLogprob | None, finish: FinishReason | None = None
    ) -> Delta:
        """Take the next token through the stop rules. With `finish`, it is the last."""
        job, params = self.job, self.job.params
        self.generated += 1
        job.completion_tokens += 1
        reason: str | int | None = None
        if token in job.ending_ids:
            finish, reason = "stop", token if token in params.stop_token_ids else None
            piece = self._text.push(token) if params.include_stop_str_in_output else ""
        else:
            finish = finish or ("length" if self.generated == params.max_tokens else None)
            piece = self._text.push(token)
        if finish:
            piece += self._text.flush()
        if self._repeated:
            piece, self._repeated = piece[self._repeated :], max(0, self._repeated - len(piece))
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

    def close(self, finish: FinishReason) -> Delta:
        """End the reply without another token."""
        delta = Delta(
            index=self.index,
            text=self._stops.flush() + self._text.flush(),
            token_ids=(),
            logprobs=None if self.job.params.logprobs is None else (),
            finish_reason=finish,
        )
        return delta if self.generated else self._opening(delta)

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
