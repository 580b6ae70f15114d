"""A request in flight and its replies: how each one is sampled, and when it ends."""

from collections.abc import Sequence
from dataclasses import replace

from skipstone.backends.protocol import Draw, SamplingRule
from skipstone.engine.masks import token_mask
from skipstone.engine.params import ending_ids
from skipstone.engine.scheduler import Track
from skipstone.text.detokenizer import Detokenizer
from skipstone.text.stops import StopMatcher
from skipstone.text.tokenizer import Tokenizer
from skipstone.types import Delta, FinishReason, Request, SamplingParams, TokenLogprob, Usage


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
        self.mask = token_mask(vocab_size, params.allowed_token_ids)
        banned = self.ending_ids if params.min_tokens else ()
        self.early_mask = token_mask(vocab_size, params.allowed_token_ids, banned)
        self.prompt_logprobs: list[TokenLogprob | None] = [None]
        self.cached_tokens = 0
        self.completion_tokens = 0
        self.submitted_at = submitted_at
        self.started_at: float | None = None
        self.first_token_at: float | None = None
        # The unfinished ones. The first computes the prompt, and the others fork from it.
        self.replies = [Reply(self, arrival, index, tokenizer) for index in range(params.n)]
        leader = self.replies[0]
        leader.tokens += request.prompt
        leader.seats = params.n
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
        self._rule = _sampling_rule(params, index)
        self._text = Detokenizer(tokenizer, request.prompt, params.skip_special_tokens)
        self._stops = StopMatcher(params.stop, include_stop=params.include_stop_str_in_output)

    def draw(self, row: int, history: Sequence[int]) -> Draw:
        """How to sample the token after `history` from `row` of the logits."""
        job = self.job
        early = len(history) - job.prompt_len < job.params.min_tokens
        return Draw(row, self._rule, history, job.prompt_len, job.early_mask if early else job.mask)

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
