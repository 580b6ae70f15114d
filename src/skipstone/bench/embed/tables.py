"""The embedding benchmark's report, for people."""

from typing import Any

from skipstone.bench.embed.engines import SKIPSTONE
from skipstone.bench.harness.results import Report
from skipstone.bench.harness.tables import Drawing, format_spread, new_table

_QUALITY = {
    "mean_cosine": "Mean cosine",
    "least_cosine": "Least cosine",
    "correlation": "Correlation",
}
# A title, and how the figure is scaled and written.
_SHARING = {
    "median_gap_s": ("The stream's median gap, ms", 1e3, ",.1f"),
    "longest_gap_s": ("Its longest gap, ms", 1e3, ",.1f"),
    "stream_tokens_per_s": ("Its tokens a second", 1, ",.1f"),
    "bulk_tokens_per_s": ("Tokens embedded a second", 1, ",.0f"),
}


def draw(report: Report) -> Drawing:
    source = f"from {report['texts']}" if report["texts"] else "of random words"
    for key, action in (("embedder", "Embedding"), ("reranker", "Reranking")):
        if task := report.get(key):
            sizes = f"{task['passages']:,} passages {source}, {task['tokens']:,} tokens"
            yield f"\n{action} with {task['model']}: {sizes}."
            yield from _draw_task(task)
    if sharing := report.get("sharing"):
        yield f"\nA stream from {sharing['model']} and a bulk of embeddings, in one server."
        table = new_table("Figure", "Alone", "Together")
        for key, (title, scale, style) in _SHARING.items():
            spreads = (sharing[name][key] for name in ("alone", "together"))
            table.add_row(title, *(format_spread(each, style, scale) for each in spreads))
        table.add_row("Share of that rate kept", "", format_spread(sharing["rate_kept"], ".0%"))
        yield table


def _draw_task(task: dict[str, Any]) -> Drawing:
    engines, limit = task["engines"], task["limit_tokens_per_s"]
    quality = [key for key in _QUALITY if all(key in each for each in engines.values())]
    speed = ("Batch", "Tokens a second", "Skipstone's lead", "One query, ms", "Skipstone's lead")
    table = new_table("Engine", *speed, *(_QUALITY[key] for key in quality))
    for name, figures in engines.items():
        leads = [
            "" if name == SKIPSTONE else format_spread(figures[key], ".2f")
            for key in ("rate_ratio", "latency_ratio")
        ]
        table.add_row(
            name,
            str(figures["batch_size"]),
            format_spread(figures["tokens_per_s"], ",.0f"),
            leads[0],
            format_spread(figures["latency_s"], ",.1f", 1e3),
            leads[1],
            *(f"{figures[key]:.5f}" for key in quality),
        )
    yield table
    share = engines[SKIPSTONE]["tokens_per_s"]["median"] / limit
    yield f"Skipstone reaches {share:.0%} of the machine's limit of {limit:,.0f} tokens a second."
