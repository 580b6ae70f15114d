"""Runs a planned pass on the back end: layers, head, sampling and scoring.

It changes no sequence and commits no position, so a pass that fails can be run again in parts.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from skipstone.backends.protocol import Backend, Draw, Floats, Pass, Span
from skipstone.engine.beams import make_offers
from skipstone.engine.handle import ProbeRows
from skipstone.engine.job import Offer, Reply
from skipstone.types import TokenLogprob

# A long prompt's logits would fill gigabytes, so only this many rows of them exist at once.
SCORED_ROWS = 64


@dataclass(slots=True)
class Outcome:
    """What a pass gave one span."""

    reply: Reply
    span: Span
    # A (token, logprob) for each row of a draft and the one before it; or, at the end of a prompt,
    # for each choice. Empty if the span stops short of the last known token.
    samples: list[tuple[int, TokenLogprob | None]]
    prompt_logprobs: Sequence[TokenLogprob] = ()
    probed: ProbeRows | None = None
    offers: Sequence[Offer] = ()  # What a beam gets in place of a sample.


def run_pass(backend: Backend, plan: Sequence[tuple[Reply, Span]]) -> list[Outcome]:
    probes = [probe for reply, _ in plan if (probe := reply.job.request.probe)]
    layers = sorted({layer for probe in probes for layer in probe.layers}) if probes else ()
    result = backend.forward([span for _, span in plan], layers)

    outcomes = []
    sampled_rows: list[int] = []  # Of `result.hidden`; a draw's row is an index into this list.
    draws: list[Draw] = []
    owners: list[Outcome] = []
    beams: list[tuple[Outcome, Draw]] = []
    first_rows = []
    end = 0
    for reply, span in plan:
        outcome = Outcome(reply, span, [])
        outcomes.append(outcome)
        end += span.outputs
        sampled = max(0, span.start + len(span.tokens) - len(reply.tokens) + 1)
        if span.outputs > sampled:
            hidden = result.hidden[end - span.outputs : end - sampled]
            position = span.start + len(span.tokens) - span.outputs
            outcome.prompt_logprobs = _score_prompt(backend, reply, hidden, position)
        first_rows.append(len(sampled_rows) if sampled else None)
        if sampled:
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
        last_logits = [None if row is None or logits is None else logits[row] for row in first_rows]
        _probe(result, outcomes, last_logits)
    return outcomes


def _draws(reply: Reply, row: int, rows: int) -> list[Draw]:
    if not reply.generated:  # The end of the prompt: every choice samples from the one row.
        choices = reply.job.replies if reply.job.params.max_tokens else []
        return [choice.draw(row, reply.tokens) for choice in choices]
    draws = [reply.draw(row, reply.tokens)]
    for guessed in range(1, rows):
        draws.append(reply.draw(row + guessed, [*reply.tokens, *reply.draft[:guessed]]))
    return draws


def _sample(backend: Backend, logits: Floats, draws: list[Draw], owners: list[Outcome]) -> None:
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
    backend: Backend, reply: Reply, hidden: Floats, position: int
) -> list[TokenLogprob]:
    """Score the token after each row of `hidden`, whose first row is at `position`."""
    top = reply.job.params.prompt_logprobs or 0
    scores: list[TokenLogprob] = []
    for start in range(0, len(hidden), SCORED_ROWS):
        chunk = hidden[start : start + SCORED_ROWS]
        rows, following = len(chunk), position + start + 1
        tokens = reply.tokens[following : following + rows]
        scores += backend.sampler.score(
            backend.head(chunk), list(range(rows)), tokens, [top] * rows
        )
    return scores


def _probe(result: Pass, outcomes: list[Outcome], last_logits: list[Floats | None]) -> None:
    end = 0
    for outcome, logits in zip(outcomes, last_logits, strict=True):
        reply, span = outcome.reply, outcome.span
        end += len(span.tokens)
        probe = reply.job.request.probe
        if probe is None or reply.generated:
            continue
        # After a preemption, a span may repeat rows that were delivered before.
        repeated = max(0, (reply.unread or 0) - span.start)
        rows = slice(end - len(span.tokens) + repeated, end)
        # Copies, since the back end may reuse its buffers.
        outcome.probed = ProbeRows(
            {layer: result.taps[layer][rows].copy() for layer in probe.layers},
            logits.copy() if probe.logits and logits is not None else None,
        )
