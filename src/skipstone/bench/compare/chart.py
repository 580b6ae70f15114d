"""A comparison as one picture: each format's single-stream speed against its quality."""

from collections import defaultdict
from itertools import cycle
from pathlib import Path
from typing import Any

from skipstone.bench.compare.engines import SKIPSTONE
from skipstone.bench.harness.results import BenchError, Report, replace_file, safe_label

# The page shows through, so every colour has a contrast of 3 or more with white and with black.
_INK = "#768390"
_OURS = "#2f81f7"
_PEERS = ("#d1680f", "#2c9a5b", "#b060d8", "#d9536f")
# Peers share formats and lie close together, where labels would collide. So a shape names each.
_SHAPES = "sD^vPX*"
_STYLE: dict[Any, Any] = {
    **dict.fromkeys(
        ("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"), _INK
    ),
    "font.size": 11,
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "svg.hashsalt": "skipstone",  # The same results give the same file.
}

# By engine, each format's (KL divergence, tokens a second, name), in order of divergence.
Points = dict[str, list[tuple[float, float, str]]]


def chart_points(report: Report) -> dict[str, Points]:
    """By model, the formats that have both figures. Each counts with its fastest setting."""
    charts: dict[str, Points] = {}
    for model in report["models"]:
        rates: dict[tuple[str, str], float] = defaultdict(float)
        for row in model["speeds"]:
            if row["workload"] == "decode":
                key = row["engine"], row["format"]
                rates[key] = max(rates[key], row["tokens_per_s"]["median"])
        for row in sorted(model["quality"], key=lambda row: row["clipped_kl"]):
            if (rate := rates[row["engine"], row["format"]]) and row["clipped_kl"] > 0:
                points = charts.setdefault(model["model"], {}).setdefault(row["engine"], [])
                points.append((row["clipped_kl"], rate, row["format"]))
    return charts


def draw_chart(charts: dict[str, Points], caption: str, file: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    if not charts:
        raise BenchError("The chart needs speed and quality. Run `decode`, and give --text.")
    theirs = [(e, each) for c in charts.values() for e, each in c.items() if e != SKIPSTONE]
    engines = sorted({engine for engine, _ in theirs})
    colours = {SKIPSTONE: _OURS} | dict(zip(engines, cycle(_PEERS)))
    formats = dict.fromkeys(name for _, each in theirs for _, _, name in each)
    shapes = dict(zip(formats, cycle(_SHAPES)))
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(2.2 + max(5.6, 4.2 * len(charts)), 4.2), layout="constrained")
        panels = figure.subplots(1, len(charts), squeeze=False)[0]
        for axes, (model, points) in zip(panels, charts.items(), strict=True):
            axes.set_title(_short_label(Path(model).name))
            _draw_panel(axes, points, colours, shapes)
        keys = [Line2D([], [], color=c, lw=2.2, label=_short_label(e)) for e, c in colours.items()]
        keys += [
            Line2D([], [], color=_INK, lw=0, marker=shape, label=_short_label(name))
            for name, shape in shapes.items()
        ]
        figure.legend(handles=keys, loc="outside right center", frameon=False)
        figure.supxlabel(_short_label(caption), fontsize=9)
        undated = {"Date": None} if file.suffix.lower() == ".svg" else None
        with replace_file(file, "Check --plot.") as partial:
            figure.savefig(partial, format=file.suffix[1:], transparent=True, metadata=undated)


def _draw_panel(axes: Any, points: Points, colours: dict[str, str], shapes: dict[str, str]) -> None:
    for engine, formats in points.items():
        colour, ours = colours[engine], engine == SKIPSTONE
        divergences, rates, _ = zip(*formats, strict=True)
        axes.plot(divergences, rates, color=colour, lw=2.2 if ours else 1.0)
        for divergence, rate, name in formats:
            axes.plot(divergence, rate, color=colour, marker="o" if ours else shapes[name], ms=7)
            if ours:
                style = {"color": colour, "weight": "bold", "ha": "center"}
                axes.annotate(
                    _short_label(name),
                    (divergence, rate),
                    (0, 9),
                    textcoords="offset points",
                    **style,
                )
    axes.set_xscale("log")
    axes.margins(x=0.12)
    axes.set_ylim(0, 1.15 * max(rate for formats in points.values() for _, rate, _ in formats))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("")
    axes.set_xlabel("KL divergence from float32, nats")
    axes.set_ylabel("Tokens a second, one stream")
    axes.grid(color=_INK, alpha=0.2)


def _short_label(text: str) -> str:
    return safe_label(text[:60])
