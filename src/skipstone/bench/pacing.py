"""How smoothly a reply streams during another request's long prefill, and what that costs."""

import statistics
from argparse import Namespace
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from skipstone.bench.harness.gaps import gaps_beside
from skipstone.bench.harness.model import BenchSpec, PackedModel, RandomPrompts
from skipstone.bench.harness.results import BenchError, Report, new_report
from skipstone.bench.harness.rounds import interleave, ratio_spread, spread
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
    trial, gaps = gaps_beside(address, prompts, partial(_prefill, address, prompts, tokens))
    return trial._replace(gaps_s=gaps)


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
