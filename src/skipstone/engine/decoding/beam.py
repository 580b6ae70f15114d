"""Beam search, by the rules of transformers' `generate`.

Each beam is an ordinary sequence to the scheduler. One whose pass is done holds its offers until
all the others have theirs, so batching and preemption change when a round ends but never how.
"""

from collections import Counter

import numpy as np

from skipstone.backends.protocol import Draw, Floats, Sampler
from skipstone.engine.ranking import score
from skipstone.engine.request import Candidate, ChoiceState, RequestState
from skipstone.types import TokenLogprob


def make_offers(sampler: Sampler, logits: Floats, draw: Draw, job: RequestState) -> list[Candidate]:
    """A beam's best next tokens: enough to fill every beam even if each end token is among them."""
    width, top = job.params.beam_width or 1, job.params.logprobs
    row = logits[draw.row]
    count = min(width + max(width, len(job.ending_ids)), len(row))
    # NumPy's exp and log differ between machines, so the normaliser comes from the sampler.
    (raw,) = sampler.score(logits, [draw.row], [0], [1 if top is None else max(count, top)])
    likeliest, its_logprob = raw.top[0]
    gains = _adjust(row - row[likeliest] + np.float32(its_logprob), draw)
    bar = np.partition(gains, -count)[-count]
    tokens = np.flatnonzero((gains >= bar) & np.isfinite(gains))
    best = tokens[np.argsort(-gains[tokens], kind="stable")[:count]].tolist()
    if not best:
        raise ValueError("no allowed token has a logit that is a number")
    logprobs: dict[int, TokenLogprob] = {}
    if top is not None:
        for rank, (token, logprob) in enumerate(raw.top, 1):
            logprobs[token] = TokenLogprob(token, logprob, rank, raw.top[:top])
        if rest := [token for token in best if token not in logprobs]:
            scored = sampler.score(logits, [draw.row] * len(rest), rest, [top] * len(rest))
            logprobs.update(zip(rest, scored, strict=True))
    return [Candidate(token, float(gains[token]), logprobs.get(token)) for token in best]


def _adjust(logprobs: Floats, draw: Draw) -> Floats:
    """Bias, penalties and mask, in place. In a search they act on logprobs and not on logits."""
    rule = draw.rule
    for token, bias in rule.logit_bias.items():
        logprobs[token] += bias
    if rule.repetition_penalty != 1:
        seen = list(set(draw.history))
        values, penalty = logprobs[seen], rule.repetition_penalty
        logprobs[seen] = np.where(values < 0, values * penalty, values / penalty)
    if rule.frequency_penalty or rule.presence_penalty:
        for token, times in Counter(draw.history[draw.prompt_len :]).items():
            logprobs[token] -= rule.frequency_penalty * times + rule.presence_penalty
    if draw.mask is not None:
        allowed = np.unpackbits(draw.mask.view(np.uint8), count=len(logprobs), bitorder="little")
        logprobs[allowed == 0] = -np.inf
    return logprobs


def next_round(job: RequestState) -> list[tuple[ChoiceState, ChoiceState]]:
    """Each next beam, after the one it grows from; none when the search is over.

    Call it once every beam has made its offers. Replies that end go to `job.finished`.
    """
    width = job.params.beam_width or 1
    offers = [(beam, offer) for beam in job.replies for offer in beam.offers]
    offers.sort(key=lambda pair: -(pair[0].total + pair[1].gain))  # Ties stay in order.
    last_round = job.replies[0].generated + 1 == job.params.max_tokens
    grown: list[tuple[ChoiceState, ChoiceState]] = []
    for place, (beam, offer) in enumerate(offers[:width] if last_round else offers):
        child = beam.branch(len(grown))
        child.total += offer.gain
        child.held.append(delta := child.push(offer.token, offer.logprob))
        if not delta.finish_reason:
            grown.append((beam, child))
            if len(grown) == width:
                break
        elif place < width:
            job.finished.append(child)
    job.finished.sort(key=score, reverse=True)
    del job.finished[width:]
    return [] if grown and _settled(job, best_beam=grown[0][1]) else grown


def _settled(job: RequestState, best_beam: ChoiceState) -> bool:
    """Whether `early_stopping` takes it that no beam can displace a finished reply."""
    params = job.params
    if len(job.finished) < (params.beam_width or 1):
        return False
    if params.early_stopping is True:
        return True
    longer_is_better = params.early_stopping == "never" and params.length_penalty > 0
    hope = score(best_beam, params.max_tokens if longer_is_better else None)
    return hope <= score(job.finished[-1])
