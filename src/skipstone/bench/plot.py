"""A picture of a load test: when each request ran, and how its latencies are spread."""

from importlib.util import find_spec
from pathlib import Path

from skipstone.bench.harness.results import BenchError, Report

_SUFFIXES = (".png", ".svg", ".pdf")
_SPREADS = {"ttft_s": "Time to first token", "time_per_output_token_s": "Time per output token"}


def check_plot(file: Path) -> None:
    """Before the run, so that none is wasted."""
    if file.suffix.lower() not in _SUFFIXES:
        raise BenchError(f"Cannot plot to {file}. End its name with {', '.join(_SUFFIXES)}.")
    if find_spec("matplotlib") is None:
        raise BenchError("A plot needs matplotlib. In Skipstone's folder: pip install '.[plot]'")


def plot_serve(report: Report, file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 7), layout="constrained")
    axes = figure.subplot_mosaic([["timeline"] * len(_SPREADS), list(_SPREADS)])
    name = "".join(char if char.isprintable() else "?" for char in report["model"][:80])
    figure.suptitle(f"{name}: {report['requests_per_s']:.2f} requests a second", parse_math=False)

    bars: dict[tuple[str, str], list[tuple[int, float, float]]] = {}
    for number, row in enumerate(report["results"], 1):
        start, end = row["start_s"], row["start_s"] + row["wall_s"]
        if row["error"] is not None:
            bars.setdefault(("Failed", "tab:red"), []).append((number, start, end))
            continue
        first = end if row["ttft_s"] is None else start + row["ttft_s"]
        bars.setdefault(("Before the first token", "tab:orange"), []).append((number, start, first))
        bars.setdefault(("Decoding", "tab:blue"), []).append((number, first, end))
    timeline, width = axes["timeline"], min(6.0, max(0.5, 150 / len(report["results"])))
    for (label, colour), spans in bars.items():
        numbers, starts, ends = zip(*spans, strict=True)
        timeline.hlines(numbers, starts, ends, colors=colour, linewidth=width, label=label)
    timeline.set(xlabel="Seconds from the start", ylabel="Request")
    timeline.locator_params(axis="y", integer=True)
    timeline.legend(loc="upper left")

    for key, title in _SPREADS.items():
        if values := [1e3 * row[key] for row in report["results"] if row.get(key) is not None]:
            axes[key].ecdf(values)
        axes[key].set(xlabel=f"{title}, ms", ylabel="Share of requests")
        axes[key].grid(alpha=0.3)
    figure.savefig(file, dpi=120)
