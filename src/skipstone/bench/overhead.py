"""What serving over HTTP costs: the same decoding, through a server and in this process."""

from argparse import Namespace
from contextlib import closing
from typing import Any

from skipstone.bench.harness import workloads
from skipstone.bench.harness.model import BenchSpec, RandomPrompts
from skipstone.bench.harness.results import BenchError, Report, new_report
from skipstone.bench.harness.rounds import interleave, ratio_spread, spread
from skipstone.bench.harness.tables import Drawing, format_spread, new_table, verdict
from skipstone.bench.harness.workloads import BatchShape, Rates
from skipstone.types import Progress

_METHOD = (
    "The model is loaded twice: in a server, and in this process, where an event loop reads its "
    "streams. After a warm-up the two take turns, and the one to go first changes every round. A "
    "ratio is taken within each round; figures are medians, with the rounds' range. Speculation is "
    "off. The HTTP client shares the server's cores.",
    *workloads.METHOD,
)
_TARGET_RATIO = 0.95
_WORKLOADS = (
    ("decode", "One stream", BatchShape(1, 16, 65)),
    ("streams-16", "16 streams", BatchShape(16, 8, 49)),
)


def measure(args: Namespace, progress: Progress) -> Report:
    spec, rows = BenchSpec.from_args(args), []
    with closing(spec.load_model(progress)) as model:
        if model.max_model_len < 128:
            raise BenchError("The workloads need a context of 128 tokens. Use another model.")
        prompts = RandomPrompts(model.tokenizer)
        with spec.serve() as server:
            runners = {
                "http": workloads.http_runner(server.address, prompts),
                "in_process": workloads.in_process_runner(model, prompts),
            }
            for name, title, shape in _WORKLOADS:
                rates = interleave(runners, [shape] * (1 + args.rounds), title, progress)
                rows.append({"name": name, "title": title, **_summarize(rates)})
    results = {"rounds": args.rounds, "target_ratio": _TARGET_RATIO, "workloads": rows}
    return new_report("overhead", _METHOD, **spec.describe(model.info), **results)


def _summarize(rates: dict[str, list[Rates]]) -> dict[str, Any]:
    """The first round is a warm-up."""
    http, in_process = ([r["decode"] for r in rates[key][1:]] for key in ("http", "in_process"))
    return {
        "http_tokens_per_s": spread(http),
        "in_process_tokens_per_s": spread(in_process),
        "ratio": ratio_spread(http, in_process),
    }


def draw(report: Report) -> Drawing:
    target = report["target_ratio"]
    table = new_table("Tokens a second", "In process", "Over HTTP", "Ratio", f"Target {target}")
    for row in report["workloads"]:
        rates = [f"{row[f'{key}_tokens_per_s']['median']:,.1f}" for key in ("in_process", "http")]
        met = row["ratio"]["median"] >= target
        table.add_row(row["title"], *rates, format_spread(row["ratio"], ".3f"), verdict(met))
    yield table
