"""A comparison as one picture: each format's single-stream speed against its quality."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from skipstone.bench.report import BenchError, Report, replacing
from skipstone.bench.sides import SKIPSTONE

# The page shows through, so every colour has a contrast of 3 or more with white and with black.
_INK = "#768390"
_OURS = ("#2f81f7", "o")
_PEERS = (("#d1680f", "s"), ("#2c9a5b", "D"), ("#b060d8", "^"), ("#d9536f", "v"))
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

# By engine: each format's KL divergence, tokens a second and name, in the order of the first.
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


def draw_chart(report: Report, file: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    if not (charts := chart_points(report)):
        raise BenchError("The chart needs speed and quality. Run `decode`, and give --text.")
    peers = sorted({engine for points in charts.values() for engine in points} - {SKIPSTONE})
    looks = {SKIPSTONE: _OURS} | {name: _PEERS[i % len(_PEERS)] for i, name in enumerate(peers)}
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(max(7, 4.8 * len(charts)), 4.4), layout="constrained")
        legend = {}
        for axes, model in zip(
            figure.subplots(1, len(charts), squeeze=False)[0], charts, strict=True
        ):
            axes.set_title(_plain(Path(model).name))
            legend |= _draw_panel(axes, charts[model], looks)
        names = [name for name in looks if name in legend]
        lines = [legend[name] for name in names]
        labels = [_plain(name) for name in names]
        figure.legend(lines, labels, loc="outside upper center", ncols=len(names), frameon=False)
        machine = f"{report['hardware']['cpu']}, {report['threads']} threads"
        figure.supxlabel(_plain(machine), fontsize=9)
        undated = {"Date": None} if file.suffix.lower() == ".svg" else None
        try:
            with replacing(file) as partial:
                figure.savefig(partial, format=file.suffix[1:], transparent=True, metadata=undated)
        except OSError as error:
            raise BenchError(f"Cannot write {file}: {error.strerror}. Check --plot.") from error


def _draw_panel(axes: Any, points: Points, looks: dict[str, tuple[str, str]]) -> dict[str, Any]:
    lines = {}
    lowest: dict[str, tuple[float, float]] = {}  # Peers share formats, and each gets one label.
    label = {"textcoords": "offset points", "ha": "center"}
    for engine, formats in points.items():
        colour, marker = looks[engine]
        divergences, rates, _ = zip(*formats, strict=True)
        width = 2.2 if engine == SKIPSTONE else 1.0
        [lines[engine]] = axes.plot(divergences, rates, color=colour, marker=marker, lw=width)
        for divergence, rate, name in formats:
            if engine == SKIPSTONE:
                at = (divergence, rate)
                axes.annotate(_plain(name), at, (0, 8), color=colour, weight="bold", **label)
            elif name not in lowest or rate < lowest[name][1]:
                lowest[name] = (divergence, rate)
    # Small formats lie close together, so every other label goes on a lower line.
    for index, (name, at) in enumerate(sorted(lowest.items(), key=lambda item: item[1])):
        drop = 29 if index and index % 2 == 0 else 17
        leader = {"arrowstyle": "-", "color": _INK, "lw": 0.5, "shrinkA": 0, "shrinkB": 4}
        axes.annotate(_plain(name), at, (0, -drop), fontsize=9, arrowprops=leader, **label)
    axes.set_xscale("log")
    axes.margins(x=0.12)
    axes.set_ylim(0, 1.15 * max(rate for formats in points.values() for _, rate, _ in formats))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("")
    axes.set_xlabel("KL divergence from float32 (lower is better)")
    axes.set_ylabel("Tokens a second, one stream")
    axes.grid(color=_INK, alpha=0.2)
    return lines


def _plain(text: str) -> str:
    return "".join(char if char.isprintable() else "?" for char in text[:60])
