"""A reply in which more happens than sampling: tokens are forced, injected, taken back or traced.

A token is first decided, and enters the transcript. It is taken, and joins the sequence's known
tokens, at once; or, if it needs a score, by the pass that gives one. It is shown when neither a
grammar's stop nor a step trigger could still replace it.
"""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

from skipstone.backends.protocol import Draw
from skipstone.engine.decoding.annotator import Annotator
from skipstone.engine.decoding.constraint import ConstraintState
from skipstone.engine.decoding.decided import DecidedToken, DecidedTokens
from skipstone.engine.decoding.steps import StepTracker
from skipstone.engine.grammar import ParserUpdate
from skipstone.engine.history import Extended
from skipstone.engine.masker import NextToken
from skipstone.engine.masks import ban_tokens, intersect, single_token_mask
from skipstone.engine.request import ChoiceState, RequestState
from skipstone.errors import RequestError
from skipstone.types import Delta, FinishReason, Origin, StepContext, TokenLogprob

_MOST_SCORED = 32  # Forced tokens that one pass scores.
_STRIDE = 16  # Forced tokens that a pass takes whatever they cost; more share it like a prompt.
_LEAST_BACKTRACKS = 256


def course_for(job: RequestState) -> ConstraintState | None:
    """The course of a job's replies, or None if they only sample."""
    request, params = job.request, job.params
    thinking = request.markup.thinking if request.markup else None
    budgeted = thinking is not None and thinking.budget is not None
    wanted = request.grammar or budgeted or params.steps or params.trace is not None
    if not (wanted and params.max_tokens):
        return None
    return ConstraintState(
        grammar=request.grammar,
        trigger=params.constraint.trigger if params.constraint else None,
        thinking=thinking,
        tokenizer=job.tokenizer,
        speller=job.speller,
        vocab_size=job.vocab_size,
        eos_token_ids=job.eos_token_ids,
    )


class GuidedChoice(ChoiceState):
    def __init__(self, job: RequestState, index: int, course: ConstraintState) -> None:
        super().__init__(job, index)
        self.plain = False
        params, grammar = job.params, job.request.grammar
        healed: bytes = grammar.healed if grammar else b""
        self._repeated = len(healed.decode())
        self._transcript = DecidedTokens(job.tokenizer)
        self._unopened, self.course = course, course.copy()
        self._steps = (
            StepTracker(params.steps, self._transcript, index, len(healed))
            if params.steps
            else None
        )
        self._annotator = Annotator(job, self._transcript)
        self._hurried = params.fast_forward and job.top is None  # Forced tokens need no pass.
        self._taken = 0
        self._backtracks = 0
        self._intact = 0  # Known tokens that no backtracking has touched since the step began.
        self._fresh: list[DecidedToken] = []  # Taken in this step.
        self._since = job.submitted_at
        self._ahead_s = 0.0  # Spent on vetting drafts, since the last token was drawn.
        # Where the grammar got stuck. A stop string among the tokens before that ends it well.
        self._fault: RequestError | None = None
        self.call: StepContext | None = None  # Set while the reply waits for its callback.
        self.slots: list[NextToken] = []  # One more than `forced` and `draft` have tokens.
        self._apply(self.course.open())
        self._ready()

    @property
    def room(self) -> int:
        left = (self.job.params.max_tokens or 0) - self._taken
        return max(0, left - len(self.forced) - len(self.draft) - 1)

    def propose(self, guesses: Sequence[int]) -> None:
        """Keep guesses while the course allows them, and put in what each would force."""
        started = time.perf_counter()
        del self.slots[len(self.forced) + len(self.draft) + 1 :]
        at = 0
        while at < len(guesses) and self.slots and (course := self.slots[-1].course):
            guess = guesses[at]
            if guess in self.job.eos_token_ids or not course.allows(guess):
                break
            course = course.copy()
            try:
                move = course.advance(guess)
            except ValueError:  # If the model takes this path too, the reply fails then.
                break
            run = [guess, *move.forced]
            if move.backtrack or course.done or len(run) > min(self.room, _MOST_SCORED):
                break
            if move.forced and not self.job.params.fast_forward:
                break
            self.draft = [*self.draft, *run]
            self.slots += [*map(self._forced_slot, move.forced), NextToken(course=course)]
            if list(guesses[at : at + len(run)]) != run:
                break
            at += len(run)
        self._ahead_s += time.perf_counter() - started

    def next_draw(self, row: int) -> Draw:
        slot = self.slots[len(self.forced) + len(self.draft)]
        if self.job.request.grammar:
            slot.compute_mask()
        # On a copy, since drawing narrows a slot's mask.
        return self.draw_for(replace(slot), row, Extended(self.tokens, [*self.forced, *self.draft]))

    def draw_for(self, slot: NextToken, row: int, history: Sequence[int]) -> Draw:
        """`draw`, under the slot's course. That outranks the request's own masks."""
        job, draw = self.job, self.draw(row, history)
        if slot.course is None:
            assert slot.forced is not None
            slot.mask = single_token_mask(job.vocab_size, slot.forced)
            return replace(draw, mask=slot.mask)
        wish = draw.mask
        if slot.mask is not None and job.params.ignore_eos:
            wish = ban_tokens(wish, job.vocab_size, job.eos_token_ids)
        slot.mask = wish if slot.mask is None else intersect(slot.mask, wish)
        temperature = slot.course.temperature
        rule = draw.rule if temperature is None else replace(draw.rule, temperature=temperature)
        return Draw(row, rule, history, draw.prompt_len, slot.mask)

    def absorb(
        self,
        ahead: Sequence[int],
        samples: Iterator[tuple[int, TokenLogprob | None]],
        waited_s: float,
    ) -> int:
        """Take what a pass gave, having run the known tokens and then `ahead`.

        It reads one of `samples` for each sampled slot. Gives the positions that the pass left
        valid, which never include the last known one.
        """
        slots = self.slots[: len(ahead) + 1]
        picks = [next(samples) if slot.sampled else None for slot in slots]
        known = self._intact = len(self.tokens)
        self.stride, backtracks = _STRIDE, self._backtracks
        self._proceed()
        # After any backtracking, the later rows were drawn under another course.
        while not (self.call or self._ended()) and self._backtracks == backtracks:
            row = len(self.tokens) - known
            if row >= len(slots) or self.tokens[known:] != list(ahead[:row]):
                break
            pick = picks[row]
            assert pick is not None
            guessed = row < len(ahead) and ahead[row] == pick[0]
            try:
                self._take(slots[row], *pick, "drafted" if guessed else "generated", waited_s)
            except RequestError as error:
                self._fault = error
                break
            waited_s = 0.0
            self._proceed()
        drawn = (entry for entry in self._fresh if entry.origin in ("generated", "drafted"))
        if payer := next(drawn, self._fresh[0] if self._fresh else None):
            payer.paid = True
        valid = self._intact
        if valid == known:
            for mine, fed in zip(self.tokens[known:], ahead, strict=False):
                if mine != fed:
                    break
                valid += 1
        return min(valid, len(self.tokens) - 1)

    def resume(self, injected: bytes) -> int:
        """Go on after the callback. Gives the known tokens that are still as they were."""
        assert self._steps is not None
        self.call, self._intact = None, len(self.tokens)
        if injected:
            match = self._steps.match()
            self._inject((self._rewind(match[0]) if match else b"") + injected)
        self._steps.called()
        self._proceed()
        return self._intact

    def release(self, now: float) -> list[Delta]:
        """End a step: give the deltas of the tokens that are final, and get ready for the next."""
        for entry in self._fresh:
            entry.latency_ms = (now - self._since) * 1000 / len(self._fresh)
        if self._fresh:
            self._fresh, self._since = [], now
        transcript, ending = self._transcript, None if self._fault else self._ended()
        final = len(transcript.text) - self.course.unsettled
        if self._steps:
            final = min(final, self._steps.held_from())
        deltas: list[Delta] = []
        while transcript.shown < self._taken:
            entry = transcript.entries[transcript.shown]
            if not ending and entry.end > final:
                break
            last = transcript.shown + 1 == self._taken
            deltas.append(self._show(entry, ending if last else None))
            if deltas[-1].finish_reason:
                return deltas
        if self._fault:
            raise self._fault
        if ending:
            deltas.append(self._annotator.annotate(self.close(ending), None, ending))
        else:
            self._ready()
        return deltas

    def _ended(self) -> FinishReason | None:
        entries, job = self._transcript.entries, self.job
        if self._taken and entries[self._taken - 1].token in job.ending_ids:
            return "stop"
        if self._taken == len(entries) and self.course.done:
            return "stop"
        most = job.params.max_tokens or 0
        # A reply that keeps taking its tokens back would otherwise never end.
        looping = self._backtracks > max(most, _LEAST_BACKTRACKS)
        return "length" if self._taken >= most or looping else None

    def _proceed(self) -> None:
        """Take the forced tokens that need no pass, and see whether the callback is due."""
        entries = self._transcript.entries
        while self._hurried and self._taken < len(entries) and not self._ended():
            self._take_next()
        if self._steps and self._taken == len(entries) and not self._ended():
            self.call = self._steps.due()

    def _take_next(self) -> DecidedToken:
        entry = self._transcript.entries[self._taken]
        self._taken += 1
        self.tokens.append(entry.token)
        self._fresh.append(entry)
        return entry

    def _take(
        self,
        slot: NextToken,
        token: int,
        logprob: TokenLogprob | None,
        origin: Origin,
        waited_s: float,
    ) -> None:
        if slot.fault:
            raise slot.fault
        if slot.course:
            self._transcript.add(token, origin, chosen=True)
        entry = self._take_next()
        entry.logprob, entry.mask = logprob, None if self.job.params.trace is None else slot.mask
        if slot.course:
            started = time.perf_counter()
            self._apply(self.course.advance(token), entry)
            if self.job.request.grammar:
                spent_s, self._ahead_s = time.perf_counter() - started + self._ahead_s, 0.0
                self.job.tally.count_mask((slot.mask_s or 0) + spent_s, waited_s + spent_s)

    def _apply(self, move: ParserUpdate, cause: DecidedToken | None = None) -> None:
        transcript = self._transcript
        count = len(transcript.entries)
        if move.backtrack:
            self._cut(count - move.backtrack)
        for name, data in move.captures:
            transcript.capture(name, data, count, cause.start if cause else 0)
        for token in move.forced:
            transcript.add(token, "forced")

    def _cut(self, count: int) -> None:
        dropped = self._transcript.cut(count)[: max(0, self._taken - count)]
        self._annotator.cut(count, dropped)
        self._backtracks += len(dropped)
        self._taken = min(self._taken, count)
        del self.tokens[self.job.prompt_len + count :]
        self._intact = min(self._intact, len(self.tokens))
        if self._steps:
            self._steps.shortened()

    def _rewind(self, at: int) -> bytes:
        """Undo the moves whose tokens reach past byte `at`. Gives their text before that byte."""
        transcript = self._transcript
        for count in range(transcript.shown, len(transcript.entries)):
            entry = transcript.entries[count]
            if entry.move is not None and entry.end > at:
                kept = bytes(transcript.text[entry.start : at])
                self._cut(count)
                transcript.undo_moves(entry.move)
                self.course = self._unopened.copy()
                self.course.open()
                for token in transcript.moves:
                    self.course.advance(token)
                return kept
        return b""

    def _inject(self, data: bytes) -> None:
        transcript, course = self._transcript, self.course
        start = len(transcript.text)
        goal = bytes(transcript.text) + data
        spelt: list[int] = []  # Last first.
        while len(transcript.text) < len(goal):
            if len(transcript.entries) >= (self.job.params.max_tokens or 0):
                return
            spelt = spelt or self.job.speller.spell(goal[len(transcript.text) :])[::-1]
            if not spelt or course.done or not course.allows(spelt[-1]):
                break
            parsing, entry = course.parsing, transcript.add(spelt.pop(), "injected", chosen=True)
            move = course.advance(entry.token)
            self._apply(move, entry)
            if move.backtrack and parsing:  # It met one of the grammar's stops, and ends there.
                return
            if move.backtrack or move.forced:
                spelt = []
                if not goal.startswith(transcript.text[: len(goal)]):
                    break
        if not transcript.text.startswith(goal):
            cause = (
                "the constraint forbids" if self.job.request.grammar else "the model cannot spell"
            )
            raise RequestError(
                f"The step callback injected {data[:80]!r}, which {cause} after "
                f"{goal[max(0, start - 40) : start]!r}. Inject text that fits there.",
                "steps",
            )

    def _ready(self) -> None:
        """Lay out the rows that the next pass may run past the known tokens."""
        owed = [
            entry.token for entry in self._transcript.entries[self._taken :][: _MOST_SCORED + 1]
        ]
        left = (self.job.params.max_tokens or 0) - self._taken
        riders = min(_MOST_SCORED, left - 1) if self.job.params.fast_forward else 0
        self.slots = [self._forced_slot(token) for token in owed]
        if not self.course.done:
            self.slots.append(NextToken(course=self.course))
        del self.slots[riders + 1 :]
        self.forced, self.draft = owed[: max(0, len(self.slots) - 1)], ()

    def _forced_slot(self, token: int) -> NextToken:
        return NextToken(forced=token, sampled=not self._hurried)

    def _show(self, entry: DecidedToken, ending: FinishReason | None) -> Delta:
        params, score = self.job.params, entry.logprob
        if params.logprobs is None and not params.best_of:
            score = None
        elif score and len(score.top) > (params.logprobs or 0):
            score = replace(score, top=score.top[: params.logprobs or 0])
        delta = self.show(entry.token, score, ending)
        return self._annotator.annotate(delta, entry, ending)
