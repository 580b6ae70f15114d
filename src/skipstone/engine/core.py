"""One step: plan a pass, run it, and commit what it gave."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count
from typing import TypeAlias

from skipstone.backends.protocol import Backend, Span
from skipstone.engine.cost import CostModel, attended_pairs
from skipstone.engine.handle import EngineStats, Event, Failure
from skipstone.engine.job import Job, Reply
from skipstone.engine.runner import Outcome, run_pass
from skipstone.engine.scheduler import Limits, Scheduler
from skipstone.text.tokenizer import Tokenizer
from skipstone.types import Delta, Request

logger = logging.getLogger(__name__)

# Guesses the tokens that follow a sequence. Each guess costs a row, and saves a pass if it is what
# the model samples anyway, so a drafter changes speed and never a token.
Drafter: TypeAlias = Callable[[Sequence[int]], Sequence[int]]


class Engine:
    """The step loop's state. It has no thread of its own, and one thread at a time may call it."""

    def __init__(
        self,
        backend: Backend,
        tokenizer: Tokenizer,
        eos_token_ids: frozenset[int],
        *,
        limits: Limits | None = None,
        drafter: Drafter | None = None,
    ) -> None:
        self.backend = backend
        self._tokenizer = tokenizer
        self._eos_token_ids = eos_token_ids
        self._drafter = drafter
        self._scheduler = Scheduler[Reply](backend.state, limits or Limits())
        self._cost = CostModel()
        self._jobs: dict[str, Job] = {}
        self._arrivals = count()
        self._events: list[Event] = []
        self._steps = 0

    @property
    def request_ids(self) -> list[str]:
        """The requests in flight."""
        return list(self._jobs)

    @property
    def idle(self) -> bool:
        return not self._jobs

    def add(self, request: Request, submitted_at: float | None = None) -> None:
        """Queue a request that `check_request` returned. The time is `time.perf_counter`'s."""
        if request.id in self._jobs:
            raise ValueError(f"the request id {request.id!r} is in use")
        job = self._jobs[request.id] = Job(
            request,
            arrival=next(self._arrivals),
            submitted_at=time.perf_counter() if submitted_at is None else submitted_at,
            tokenizer=self._tokenizer,
            vocab_size=self.backend.vocab_size,
            eos_token_ids=self._eos_token_ids,
        )
        self._scheduler.add(job.replies[0])

    def cancel(self, request_id: str) -> None:
        if job := self._jobs.pop(request_id, None):
            while job.replies:
                self._scheduler.remove(job.replies.pop())

    def stats(self) -> EngineStats:
        pages = self.backend.state.stats()
        return EngineStats(
            running=len(self._scheduler.running),
            waiting=len(self._scheduler.waiting),
            pages_used=pages.pages_used,
            pages_cached=pages.pages_cached,
            pages_free=pages.pages_free,
            page_size=pages.page_size,
            steps=self._steps,
            preemptions=self._scheduler.preemptions,
        )

    def plan(self) -> list[tuple[Reply, Span]]:
        """The first half of a step, which is quick. Pass its result straight to `run`."""
        return self._scheduler.plan(self._cost.fit)

    def run(self, plan: Sequence[tuple[Reply, Span]]) -> list[Event]:
        """The second half. A fault in the model's work fails only the requests that cause it."""
        if plan:
            self._steps += 1
            self._attempt(plan)
        events, self._events = self._events, []
        return events

    def _attempt(self, plan: Sequence[tuple[Reply, Span]]) -> None:
        started = time.perf_counter()
        try:
            outcomes = run_pass(self.backend, plan)
        except Exception as error:
            if len(plan) == 1:
                self._fail(plan[0][0].job, error)
                return
            logger.warning("A pass failed (%r); running its sequences one by one.", error)
            for part in plan:
                if part[0].job.replies:
                    self._attempt([part])
            return
        now = time.perf_counter()
        rows = head_rows = pairs = 0
        for outcome in outcomes:
            span, job = outcome.span, outcome.reply.job
            rows += len(span.tokens)
            head_rows += span.outputs
            pairs += attended_pairs(span.start, len(span.tokens))
            if job.started_at is None:
                job.started_at, job.cached_tokens = started, span.start
            try:
                if job.replies:  # Unless another of its choices has just failed.
                    self._commit(outcome, now)
            except Exception as error:
                self._fail(job, error)
        self._cost.observe(rows, head_rows, pairs, now - started)

    def _commit(self, outcome: Outcome, now: float) -> None:
        reply, job = outcome.reply, outcome.reply.job
        stop = outcome.span.start + len(outcome.span.tokens)
        job.prompt_logprobs += outcome.prompt_logprobs
        if outcome.probed:
            self._events.append((job.request.id, outcome.probed))
        if reply.unread is not None:
            reply.unread = max(reply.unread, stop)
        if stop < len(reply.tokens):
            self._scheduler.advance(reply, stop)
        elif reply.generated:
            self._extend(reply, outcome, now)
        else:
            self._begin(reply, outcome, now)

    def _begin(self, leader: Reply, outcome: Outcome, now: float) -> None:
        """The prompt is computed: fork the choices, and give each its first token."""
        job = leader.job
        job.first_token_at = now
        leader.unread, leader.scored = None, False
        self._scheduler.advance(leader, job.prompt_len)
        for reply in job.replies[1:]:
            reply.tokens += leader.tokens
            self._scheduler.fork(leader, reply)
        for index, reply in enumerate(job.replies.copy()):
            delta = reply.push(*outcome.samples[index]) if outcome.samples else reply.empty()
            self._conclude(reply, delta, now)

    def _extend(self, reply: Reply, outcome: Outcome, now: float) -> None:
        """Keep samples for as long as the draft guessed them, since each row assumed that."""
        delta = reply.push(*outcome.samples[0])
        for guess, sample in zip(reply.draft, outcome.samples[1:], strict=False):
            if delta.finish_reason or guess != reply.tokens[-1]:
                break
            self._events.append((reply.job.request.id, delta))
            delta = reply.push(*sample)
        self._scheduler.advance(reply, len(reply.tokens) - 1)
        self._conclude(reply, delta, now)

    def _conclude(self, reply: Reply, delta: Delta, now: float) -> None:
        """Send a reply's last delta of the step, and retire it or ready it for the next."""
        job = reply.job
        if delta.finish_reason:
            self._scheduler.remove(reply)
            job.replies.remove(reply)
            if not job.replies:
                del self._jobs[job.request.id]
                delta = replace(delta, usage=job.usage(now))
        elif self._drafter:
            useful = (job.params.max_tokens or 0) - reply.generated - 1
            reply.draft = self._drafter(reply.tokens)[:useful]
        self._events.append((job.request.id, delta))

    def _fail(self, job: Job, error: Exception) -> None:
        logger.error("A request failed.", exc_info=error)
        self.cancel(job.request.id)
        self._events.append((job.request.id, Failure.of(error)))
