"""One step: plan a pass, run it, and commit what it gave."""

import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import count

from skipstone.backends.protocol import Backend
from skipstone.cache.store import Span
from skipstone.engine.continuation import ContinuationTokenizer
from skipstone.engine.cost import CostModel, attended_pairs
from skipstone.engine.decoding.beam import next_round
from skipstone.engine.decoding.guided import GuidedChoice, course_for
from skipstone.engine.drafting import Drafter, with_drafts, with_held_text
from skipstone.engine.events import EngineStats, Event, Failure, Totals
from skipstone.engine.masker import MaskWorker
from skipstone.engine.ranking import best_deltas
from skipstone.engine.request import ChoiceState, RequestState
from skipstone.engine.runner import SpanOutput, run_pass
from skipstone.engine.scheduler import Limits, Scheduler
from skipstone.errors import RequestError
from skipstone.text.tokenizer import Tokenizer
from skipstone.types import Delta, Request

logger = logging.getLogger(__name__)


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
        self._speller = ContinuationTokenizer(tokenizer)
        self._masker = MaskWorker()
        self._eos_token_ids = eos_token_ids
        self._drafter = drafter
        self._scheduler = Scheduler[ChoiceState](backend.state, limits or Limits())
        self._cost = CostModel()
        self._jobs: dict[str, RequestState] = {}
        self._arrivals = count()
        self._events: list[Event] = []
        self._totals = Totals()

    @property
    def request_ids(self) -> list[str]:
        """The requests in flight."""
        return list(self._jobs)

    @property
    def idle(self) -> bool:
        """Whether a step would find nothing to do. Paused and waiting replies do not count."""
        return self._scheduler.idle

    def add(self, request: Request, submitted_at: float | None = None) -> None:
        """Queue a request that `check_request` returned. The time is `time.perf_counter`'s."""
        if request.id in self._jobs:
            raise ValueError(f"the request id {request.id!r} is in use")
        job = RequestState(
            request,
            arrival=next(self._arrivals),
            submitted_at=time.perf_counter() if submitted_at is None else submitted_at,
            tokenizer=self._tokenizer,
            speller=self._speller,
            vocab_size=self.backend.info.vocab_size,
            eos_token_ids=self._eos_token_ids,
        )
        course = course_for(job)
        job.start(
            lambda index: GuidedChoice(job, index, course) if course else ChoiceState(job, index)
        )
        self._jobs[request.id] = job
        self._scheduler.add(job.replies[0])

    def cancel(self, request_id: str) -> None:
        if job := self._jobs.pop(request_id, None):
            while job.replies:
                self._retire(job.replies.pop())

    def pause(self, request_id: str, paused: bool) -> None:
        """Take a streaming request off the schedule, or put it back. No token changes."""
        job = self._jobs.get(request_id)
        if job is None or job.paused == paused or job.first_token_at is None or job.ranked:
            return
        job.paused = paused
        for reply in job.replies:
            (self._scheduler.remove if paused else self._scheduler.add)(reply)

    def resume(self, request_id: str, index: int, injected: bytes) -> list[Event]:
        """Wake the choice that sent a `StepContext`. Gives the events that follow at once."""
        job = self._jobs.get(request_id)
        reply = next((r for r in job.replies if r.index == index), None) if job else None
        if job and isinstance(reply, GuidedChoice) and reply.asleep:
            try:
                intact = min(reply.resume(injected), len(reply.tokens) - 1)
                reply.asleep = False
                if reply.state is not None:
                    self._scheduler.advance(reply, min(reply.computed, intact))
                elif not job.paused:
                    self._scheduler.add(reply)
                self._release(reply, time.perf_counter())
            except Exception as error:
                self._fail(job, error)
        events, self._events = self._events, []
        return events

    def close(self) -> None:
        self._masker.close()
        self.backend.close()

    def stats(self) -> EngineStats:
        pages = self.backend.state.stats()
        self._totals.preemptions = self._scheduler.preemptions
        return EngineStats(
            **vars(self._totals),
            running=len(self._scheduler.running),
            waiting=len(self._scheduler.waiting),
            pages_used=pages.pages_used,
            pages_cached=pages.pages_cached,
            pages_free=pages.pages_free,
            page_size=pages.page_size,
            state_bytes_used=pages.state_bytes_used,
            state_bytes_cached=pages.state_bytes_cached,
        )

    def plan(self) -> list[tuple[ChoiceState, Span]]:
        """The first half of a step, which is quick. Pass its result straight to `run`."""
        return self._scheduler.plan(self._cost.fit, self._cost.reach())

    def run(self, plan: Sequence[tuple[ChoiceState, Span]]) -> list[Event]:
        """The second half. A fault in the model's work fails only the requests that cause it."""
        if plan:
            self._totals.steps += 1
            if self._drafter:
                plan = with_drafts(plan, self._drafter, self.backend.state)
            self._attempt(with_held_text(plan, self.backend.state))
        events, self._events = self._events, []
        return events

    def _attempt(self, plan: Sequence[tuple[ChoiceState, Span]]) -> None:
        started = time.perf_counter()
        try:
            outcomes = run_pass(self.backend, plan, self._masker)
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
        if self._drafter:
            self._drafter.observe([span for _, span in plan], now - started)
        rows = head_rows = pairs = 0
        for outcome in outcomes:
            span, job = outcome.span, outcome.reply.job
            rows += len(span.tokens)
            head_rows += span.outputs
            pairs += attended_pairs(span.start, len(span.tokens))
            if job.started_at is None:
                job.started_at, job.cached_tokens = started, span.start
                self._totals.prefix_cache_queries += job.prompt_len
                self._totals.prefix_cache_hits += span.start
            try:
                if job.replies:  # Unless another of its choices has just failed.
                    self._commit(outcome, now)
            except Exception as error:
                self._fail(job, error)
        self._cost.observe(rows, head_rows, pairs, now - started)

    def _commit(self, outcome: SpanOutput, now: float) -> None:
        reply, job = outcome.reply, outcome.reply.job
        stop = outcome.span.start + len(outcome.span.tokens)
        job.prompt_logprobs += outcome.prompt_logprobs
        if outcome.probed:
            self._events.append((job.request.id, outcome.probed))
        if reply.unread is not None:
            reply.unread = max(reply.unread, stop)
        if stop < len(reply.tokens):
            self._scheduler.advance(reply, stop)
            return
        if first := job.first_token_at is None:
            job.first_token_at = now
            reply.unread, reply.scored = None, False
            self._totals.prompt_tokens += job.prompt_len
        if job.params.beam_width:
            self._search(reply, outcome, now)
        elif isinstance(reply, GuidedChoice):
            self._guide(reply, outcome, now, first)
        elif not first:
            self._extend(reply, outcome, now)
        else:
            self._begin(reply, outcome, now)

    def _begin(self, leader: ChoiceState, outcome: SpanOutput, now: float) -> None:
        """The prompt is computed: fork the choices, and give each its first token."""
        job = leader.job
        self._scheduler.advance(leader, job.prompt_len)
        for reply in job.replies[1:]:
            reply.tokens += leader.tokens
            self._scheduler.fork(leader, reply)
        for index, reply in enumerate(job.replies.copy()):
            delta = (
                reply.push(*outcome.samples[index]) if outcome.samples else reply.close("length")
            )
            self._conclude(reply, delta, now)

    def _extend(self, reply: ChoiceState, outcome: SpanOutput, now: float) -> None:
        """Keep samples for as long as the draft guessed them, since each row assumed that."""
        before = reply.generated
        delta = reply.push(*outcome.samples[0])
        for guess, sample in zip(reply.draft, outcome.samples[1:], strict=False):
            if delta.finish_reason or guess != reply.tokens[-1]:
                break
            self._emit(reply, delta)
            delta = reply.push(*sample)
        if guesses := len(outcome.samples) - 1:
            self._count_draft(reply.job, guesses, reply.generated - before - 1)
            reply.job.tally.saved += reply.generated - before - 1
        self._scheduler.advance(reply, len(reply.tokens) - 1)
        self._conclude(reply, delta, now)

    def _guide(self, leader: GuidedChoice, outcome: SpanOutput, now: float, first: bool) -> None:
        """`_extend` for a guided reply; or `_begin`, if this is the end of its prompt."""
        known, span = len(leader.tokens), outcome.span
        ahead = span.tokens[known - span.start :]
        replies = [leader]
        if first:
            replies = [reply for reply in leader.job.replies if isinstance(reply, GuidedChoice)]
            for reply in replies[1:]:
                reply.tokens += leader.tokens
        samples, waited_s = iter(outcome.samples), outcome.waited_s / len(replies)
        valid = min([reply.absorb(ahead, samples, waited_s) for reply in replies])
        if guesses := len(ahead) and len(leader.draft):
            self._count_draft(leader.job, guesses, max(0, valid - known - len(leader.forced)))
        self._scheduler.advance(leader, valid)
        for reply in replies[1:]:
            self._scheduler.fork(leader, reply)
        for reply in replies:
            self._release(reply, now)

    def _release(self, reply: GuidedChoice, now: float) -> None:
        """Send the tokens that are final, and the call to the step callback if one is due."""
        deltas = reply.release(now)
        last = deltas.pop() if deltas and deltas[-1].finish_reason else None
        for delta in deltas:
            self._emit(reply, delta)
        if last:
            self._conclude(reply, last, now)
        elif reply.call:
            reply.asleep = True
            self._events.append((reply.job.request.id, reply.call))

    def _conclude(self, reply: ChoiceState, delta: Delta, now: float) -> None:
        """Send a reply's last delta of the step, and retire it if that was its last."""
        job = reply.job
        self._emit(reply, delta)
        if delta.finish_reason:
            self._retire(reply)
            job.replies.remove(reply)
            job.finished.append(reply)
            if not job.replies:
                self._finish(job, now)

    def _retire(self, reply: ChoiceState) -> None:
        self._scheduler.remove(reply)
        if self._drafter:
            self._drafter.retire(reply)

    def _count_draft(self, job: RequestState, tokens: int, accepted: int) -> None:
        self._totals.count_draft(tokens, accepted)
        job.tally.drafted += tokens
        job.tally.accepted += accepted

    def _search(self, beam: ChoiceState, outcome: SpanOutput, now: float) -> None:
        """Keep a beam's offers. When the last beam has made its own, replace them all."""
        job = beam.job
        self._scheduler.advance(beam, len(beam.tokens))
        beam.offers = outcome.offers
        if not all(other.offers for other in job.replies):
            return
        grown = next_round(job)
        for parent, child in grown:
            self._scheduler.fork(parent, child)
        for parent in job.replies:
            self._scheduler.remove(parent)
        job.replies = [child for _, child in grown]
        if not grown:
            self._finish(job, now)

    def _emit(self, reply: ChoiceState, delta: Delta) -> None:
        self._totals.generation_tokens += len(delta.token_ids)
        if reply.job.ranked:
            reply.held.append(delta)
            reply.total += sum(entry.logprob for entry in delta.logprobs or ())
        else:
            self._events.append((reply.job.request.id, delta))

    def _finish(self, job: RequestState, now: float) -> None:
        """Send what the request held back, and put its usage on its last delta."""
        request_id = job.request.id
        if job.ranked:
            deltas = best_deltas(job)
            self._events += [(request_id, delta) for delta in deltas]
            if job.params.beam_width:  # Beams that were dropped are not counted.
                job.completion_tokens = len(deltas)
                self._totals.generation_tokens += len(deltas)
        _, last = self._events[-1]
        assert isinstance(last, Delta)
        self._events[-1] = (request_id, replace(last, usage=job.usage(now)))
        del self._jobs[request_id]
        job.finished.clear()  # They refer to the job, and so would wait for the collector.

    def _fail(self, job: RequestState, error: Exception) -> None:
        if not isinstance(error, RequestError):  # The caller's own fault, and the caller is told.
            logger.error("A request failed.", exc_info=error)
        self.cancel(job.request.id)
        self._events.append((job.request.id, Failure.of(error)))
