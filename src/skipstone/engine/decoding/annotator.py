"""What a guided reply tells beside its text: its captures, its trace and what each token cost."""

from collections.abc import Iterable
from dataclasses import replace

from skipstone.engine.decoding.decided import DecidedToken, DecidedTokens
from skipstone.engine.request import RequestState
from skipstone.engine.trace import Tracer
from skipstone.types import Delta, FinishReason, Origin, TokenTrace


class Annotator:
    def __init__(self, job: RequestState, transcript: DecidedTokens) -> None:
        self._job = job
        self._transcript = transcript
        top = job.params.trace
        self._tracer = None if top is None else Tracer(job.tokenizer, top)
        self._dropped: list[
            tuple[int, DecidedToken]
        ] = []  # With their places, until they are counted.

    def cut(self, count: int, dropped: Iterable[DecidedToken]) -> None:
        """The transcript has been cut to `count` entries, and these had been taken."""
        self._dropped = [(min(at, count), entry) for at, entry in self._dropped]
        self._dropped += [(count, entry) for entry in dropped]

    def annotate(
        self, delta: Delta, entry: DecidedToken | None, ending: FinishReason | None
    ) -> Delta:
        """Count a delta's token and those dropped before it, and add captures and the trace."""
        job, transcript, tracer = self._job, self._transcript, self._tracer
        lines: list[TokenTrace] = []
        if tracer and not transcript.shown:
            job.prompt_trace = job.prompt_trace or tracer.prompt(
                job.request.prompt, job.cached_tokens, job.prompt_logprobs
            )
            lines += job.prompt_trace
        passed: list[tuple[DecidedToken, Origin]] = []
        while self._dropped and self._dropped[0][0] <= transcript.shown:
            passed.append((self._dropped.pop(0)[1], "backtracked"))
            job.tally.backtracked += 1
        if entry:
            passed.append((entry, entry.origin))
            transcript.shown += 1
        for each, origin in passed:
            if not each.paid:
                job.tally.count_unpaid(drawn=each.origin in ("generated", "drafted"))
            if tracer:
                lines.append(
                    tracer.line(each.token, origin, each.logprob, each.mask, each.latency_ms)
                )
                each.mask = None
        captures = transcript.new_captures(complete=ending == "stop")
        if tracer or captures:
            return replace(delta, captures=captures, trace=tuple(lines) if tracer else None)
        return delta
