"""How smoothly a reply streams during another request's long prefill, and what that costs."""

import statistics
import time
from argparse import Namespace
from collections.abc import Sequence
from functools import partial
from itertools import islice, pairwise
from typing import NamedTuple

import httpx

from skipstone.bench.harness.model import BenchSpec, PackedModel, RandomPrompts
from skipstone.bench.harness.results import BenchError, Report, new_report
from skipstone.bench.harness.rounds import interleave, ratio_spread, run_in_background, spread
from skipstone.bench.harness.servers import ServerAddress
from skipstone.bench.harness.tables import Drawing, format_spread, new_table, verdict
from skipstone.bench.harness.workloads import BatchShape, send_batch
from skipstone.types import Progress

_PROMPT_TOKENS = 4000
_GAP_BUDGET_S = 0.15
_MIN_SHARE = 0.7
_METHOD = (
    "Each round sends a new prompt of random words to /v1/completions twice: alone, and while "
    "another reply streams. Their order changes every round. A prompt's rate is its tokens over "
    "the time from sending it to its first token, and the share is the second rate over the first, "
    "within a round.",
    "A gap is the time between two of the other reply's chunks, as the client sees them, for every "
    "pair that overlaps the reading of the prompt. That reply repeats one word, so each token is a "
    "chunk. Speculation is off.",
)


class PrefillTrial(NamedTuple):
    """Times are `time.perf_counter`'s."""

    sent_at: float
    first_token_at: float
    gaps_s: Sequence[float] = ()  # Between the chunks of the reply that streamed meanwhile.


def measure(args: Namespace, progress: Progress) -> Report:
    model = PackedModel(BenchSpec.from_args(args), progress)
    if model.info.max_model_len <= _PROMPT_TOKENS:
        raise BenchError(
            f"This benchmark needs a context of {_PROMPT_TOKENS + 1} tokens, and the model has "
            f"{model.info.max_model_len}. Use another model."
        )
    with model.spec.serve() as server:
        runners = {
            "alone": partial(_prefill, server.address, model.prompts),
            "beside": partial(_prefill_beside_stream, server.address, model.prompts),
        }
        runners["alone"](128)  # A warm-up.
        trials = interleave(runners, [_PROMPT_TOKENS] * args.rounds, "Measuring", progress)
    alone, beside = (
        [_PROMPT_TOKENS / (trial.first_token_at - trial.sent_at) for trial in trials[name]]
        for name in runners
    )
    gaps = [trial.gaps_s for trial in trials["beside"]]
    return new_report(
        "pacing",
        _METHOD,
        **model.facts,
        rounds=args.rounds,
        prompt_tokens=_PROMPT_TOKENS,
        alone_tokens_per_s=spread(alone),
        beside_tokens_per_s=spread(beside),
        share=ratio_spread(beside, alone),
        least_share=_MIN_SHARE,
        median_gap_s=spread([statistics.median(each) for each in gaps]),
        longest_gap_s=spread([max(each) for each in gaps]),
        gap_budget_s=_GAP_BUDGET_S,
    )


def _prefill(address: ServerAddress, prompts: RandomPrompts, tokens: int) -> PrefillTrial:
    [reply] = send_batch(address, prompts, BatchShape(1, tokens, 1))
    return PrefillTrial(reply.sent_at, reply.chunks[0][0])


def _prefill_beside_stream(
    address: ServerAddress, prompts: RandomPrompts, tokens: int
) -> PrefillTrial:
    """Read a reply from one chunk before the prefill starts until one after it ends."""
    # The server stops this reply at the end of the context.
    body = {"prompt": prompts.token_ids(16), "max_tokens": 2**30, "stream": True}
    body |= {"temperature": 0, **prompts.sampling}
    url = f"http://{address.host}:{address.port}{address.api}/completions"
    try:
        with httpx.stream("POST", url, json=body, timeout=600, trust_env=False) as response:
            lines = response.raise_for_status().iter_lines()
            chunks = (line for line in lines if line.startswith("data: {"))
            arrivals = [time.perf_counter() for _ in islice(chunks, 1)]
            prefill = run_in_background(partial(_prefill, address, prompts, tokens))
            for _ in chunks:
                done = prefill.done()  # Read first, so that the last arrival is after its end.
                arrivals.append(time.perf_counter())
                if done:
                    break
    except httpx.HTTPError as error:
        raise address.unreachable(error) from error
    start, stop, _gaps = prefill.result()
    return PrefillTrial(start, stop, gaps_during(arrivals, start, stop))


def gaps_during(arrivals: Sequence[float], start: float, stop: float) -> list[float]:
    """The times between neighbouring arrivals, for those that overlap the interval at all."""
    if not arrivals or arrivals[0] > start or arrivals[-1] < stop:
        raise BenchError(
            "The other reply did not last for the whole of the prompt. Use a model with a longer "
            "context."
        )
    return [late - early for early, late in pairwise(arrivals) if late > start and early < stop]


def draw(report: Report) -> Drawing:
    table = new_table("Figure", "Median (range)", "Target", "")

    def add(title: str, key: str, style: str, *target: str, scale: float = 1) -> None:
        table.add_row(title, format_spread(report[key], style, scale), *target)

    min_share, budget_s = report["least_share"], report["gap_budget_s"]
    kept = verdict(report["share"]["median"] >= min_share)
    # A stall is felt whenever it comes, so the worst round decides.
    smooth = verdict(report["longest_gap_s"]["max"] < budget_s)
    add("Prefill alone, tokens a second", "alone_tokens_per_s", ",.0f")
    add("Prefill beside a stream", "beside_tokens_per_s", ",.0f")
    add("Share of its rate kept", "share", ".0%", f"{min_share:.0%}", kept)
    add("The stream's median gap, ms", "median_gap_s", ",.0f", scale=1e3)
    add("Its longest gap, ms", "longest_gap_s", ",.0f", f"{budget_s * 1e3:.0f}", smooth, scale=1e3)
    yield f"The prompt has {report['prompt_tokens']:,} tokens."
    yield table
