"""Runs a planned pass on the back end: layers, head, sampling and scoring.

It changes no sequence and commits no position, so a pass that fails can be run again in parts.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from skipstone.backends.protocol import Backend, Draw, Floats, Pass
from skipstone.cache.store import Span
from skipstone.engine.decoding.beam import make_offers
from skipstone.engine.decoding.guided import GuidedChoice
from skipstone.engine.events import ProbeRows
from skipstone.engine.history import Extended
from skipstone.engine.masker import MaskWorker, NextToken
from skipstone.engine.request import Candidate, ChoiceState
from skipstone.types import TokenLogprob

# A long prompt's logits would fill gigabytes, so only this many rows of them exist at once.
MAX_SCORED_ROWS = 64


@dataclass(slots=True)
class SpanOutput:
    """What a pass gave one span."""

    reply: ChoiceState
    span: Span
    # A (token, logprob) for each row of a draft and the one before it; or, at the end of a prompt,
    # for each choice. A guided reply has one for each sampled slot, choice after choice.
    # Empty if the span stops short of the last known token.
    samples: list[tuple[int, TokenLogprob | None]]
    prompt_logprobs: Sequence[TokenLogprob] = ()
    probed: ProbeRows | None = None
    offers: Sequence[Candidate] = ()  # What a beam gets in place of a sample.
    waited_s: float = 0.0  # Its share of the time for masks that the pass did not hide.


def run_pass(
    backend: Backend, plan: Sequence[tuple[ChoiceState, Span]], masker: MaskWorker
) -> list[SpanOutput]:
    for reply, span in plan:
        if not (reply.plain and reply.generated and span.start + 1 == len(reply.tokens)):
            return _run_mixed(backend, plan, masker)
    return _run_plain(backend, plan)


def _run_plain(backend: Backend, plan: Sequence[tuple[ChoiceState, Span]]) -> list[SpanOutput]:
    """The usual step, in which every row only needs a token.

    The weights have just flushed the CPU's caches, so here Python pays for each line of code and
    each object that it touches, at several times the usual price. This route touches few.
    """
    spans = []
    draws: list[Draw] = []
    for reply, span in plan:
        spans.append(span)
        draws += _draws(reply, len(draws), span.outputs)
    tokens = backend.decode(spans, draws)
    outcomes, row = [], 0
    for reply, span in plan:
        samples: list[tuple[int, TokenLogprob | None]] = []
        for token in tokens[row : row + span.outputs]:
            samples.append((token, None))
        outcomes.append(SpanOutput(reply, span, samples))
        row += span.outputs
    return outcomes


def _run_mixed(
    backend: Backend, plan: Sequence[tuple[ChoiceState, Span]], masker: MaskWorker
) -> list[SpanOutput]:
    probes = [probe for reply, _ in plan if (probe := reply.job.request.probe)]
    layers = sorted({layer for probe in probes for layer in probe.layers}) if probes else ()
    guided = {reply: _slots(reply, span) for reply, span in plan if type(reply) is GuidedChoice}
    masked = [
        slot
        for reply, slots in guided.items()
        if reply.job.request.grammar
        for _, _, slot in slots
        if slot.course
    ]
    if masked:
        masker.start(masked)
    try:
        result = backend.forward([span for _, span in plan], layers)
    finally:
        wait_s = masker.finish() / len(masked) if masked else 0.0

    outcomes = []
    sampled_rows: list[int] = []  # Of `result.hidden`; a draw's row is an index into this list.
    draws: list[Draw] = []
    owners: list[SpanOutput] = []
    beams: list[tuple[SpanOutput, Draw]] = []
    first_rows = []
    end = 0
    for reply, span in plan:
        outcome = SpanOutput(reply, span, [])
        outcomes.append(outcome)
        end += span.outputs
        sampled = max(0, span.start + len(span.tokens) - len(reply.tokens) + 1)
        if span.outputs > sampled:
            hidden = result.hidden[end - span.outputs : end - sampled]
            position = span.start + len(span.tokens) - span.outputs
            outcome.prompt_logprobs = _score_prompt(backend, reply, hidden, position)
        first_rows.append(len(sampled_rows) if sampled else None)
        if sampled and reply in guided:
            slots = guided[reply]
            rows = sorted(
                {row for _, row, _ in slots} | ({0} if reply.job.request.probe else set())
            )
            ahead = span.tokens[len(reply.tokens) - span.start :]
            for choice, row, slot in slots:
                history = Extended(reply.tokens, ahead[:row]) if row else reply.tokens
                draws.append(choice.draw_for(slot, len(sampled_rows) + rows.index(row), history))
                owners.append(outcome)
                outcome.waited_s += wait_s if slot.course else 0.0
            sampled_rows += [end - sampled + row for row in rows]
        elif sampled:
            for draw in _draws(reply, len(sampled_rows), sampled):
                if reply.job.params.beam_width:
                    beams.append((outcome, draw))
                else:
                    draws.append(draw)
                    owners.append(outcome)
            sampled_rows += range(end - sampled, end)

    logits = None
    if sampled_rows:
        every_row = len(sampled_rows) == end
        logits = backend.head(result.hidden if every_row else result.hidden[sampled_rows])
        if draws:
            _sample(backend, logits, draws, owners)
        for outcome, draw in beams:
            outcome.offers = make_offers(backend.sampler, logits, draw, outcome.reply.job)
    if probes:
        _probe(result, outcomes, logits, first_rows)
    return outcomes


def _slots(reply: GuidedChoice, span: Span) -> list[tuple[GuidedChoice, int, NextToken]]:
    """What to draw from a span: for which choice, and how many rows past the last known token."""
    rows = max(0, span.start + len(span.tokens) - len(reply.tokens) + 1)
    choices = reply.job.replies if reply.job.first_token_at is None else [reply]
    return [
        (choice, row, slot)
        for choice in choices
        if isinstance(choice, GuidedChoice)
        for row, slot in enumerate(choice.slots[:rows])
        if slot.sampled
    ]


def _draws(reply: ChoiceState, row: int, rows: int) -> list[Draw]:
    if not reply.generated:  # The end of the prompt: every choice samples from the one row.
        choices = reply.job.replies if reply.job.params.max_tokens else []
        return [choice.draw(row, reply.tokens) for choice in choices]
    draws = [reply.draw(row, reply.tokens)]
    for guessed in range(1, rows):
        draws.append(reply.draw(row + guessed, Extended(reply.tokens, reply.draft[:guessed])))
    return draws


def _sample(backend: Backend, logits: Floats, draws: list[Draw], owners: list[SpanOutput]) -> None:
    tokens = backend.sampler.sample(logits, draws)
    tops = {at: top for at, owner in enumerate(owners) if (top := owner.reply.job.top) is not None}
    scores: dict[int, TokenLogprob] = {}
    if tops:
        rows, chosen = [draws[at].row for at in tops], [tokens[at] for at in tops]
        scored = backend.sampler.score(logits, rows, chosen, list(tops.values()))
        scores = dict(zip(tops, scored, strict=True))
    for at, owner in enumerate(owners):
        owner.samples.append((tokens[at], scores.get(at)))


def _score_prompt(
    backend: Backend, reply: ChoiceState, hidden: Floats, position: int
) -> list[TokenLogprob]:
    """Score the token after each row of `hidden`, whose first row is at `position`."""
    top = reply.job.params.prompt_logprobs or 0
    scores: list[TokenLogprob] = []
    for start in range(0, len(hidden), MAX_SCORED_ROWS):
        chunk = hidden[start : start + MAX_SCORED_ROWS]
        rows, following = len(chunk), position + start + 1
        tokens = reply.tokens[following : following + rows]
        scores += backend.sampler.score(
            backend.head(chunk), list(range(rows)), tokens, [top] * rows
        )
    return scores


def _probe(
    result: Pass, outcomes: list[SpanOutput], logits: Floats | None, first_rows: list[int | None]
) -> None:
    end = 0
    for outcome, row in zip(outcomes, first_rows, strict=True):
        reply, span = outcome.reply, outcome.span
        end += len(span.tokens)
        probe = reply.job.request.probe
        if probe is None or reply.job.first_token_at is not None:
            continue
        # After a preemption, a span may repeat rows that were delivered before.
        repeated = max(0, (reply.unread or 0) - span.start)
        first = end - len(span.tokens)
        rows = slice(first + repeated, min(end, first + len(reply.tokens) - span.start))
        # Copies, since the back end may reuse its buffers.
        outcome.probed = ProbeRows(
            {layer: result.taps[layer][rows].copy() for layer in probe.layers},
            logits[row].copy() if probe.logits and logits is not None and row is not None else None,
        )
