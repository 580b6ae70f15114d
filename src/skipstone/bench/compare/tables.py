"""One model's part of a comparison, as tables that can be pasted into Markdown."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import RenderableType
from rich.table import Column, Table
from rich.text import Text

Row = Mapping[str, Any]


def draw_model(model: Row) -> Iterator[RenderableType]:
    yield Text(f"\n{model['model']}", style="bold")
    if reads := model["read_bytes_per_s"]:
        macs = (f"{_ranged(r, ',.0f', 1e-9)} {kind}" for kind, r in model["macs_per_s"].items())
        rates = f"{_ranged(reads, '.1f', 1e-9)} bytes read; multiply-adds {', '.join(macs)}"
        yield Text(f"Billions a second: {rates}")
    if other := model["other_cpu_share"]:
        yield Text(f"Other programs took {_ranged(other, '.0%')} of a core during turns.")
    yield from _table(
        ("Workload", "Format", "Fastest peer"),
        ("Skipstone", "Peer", "Ratio", "Rounds"),
        [_ratio(row) for row in model["ratios"]],
    )
    if not all(row["interleaved"] for row in model["ratios"]):
        yield Text("* The two sides were timed in different runs.")
    yield from _table(
        ("Workload", "Side"),
        ("Tokens a second", "Rounds", "Share of the limit"),
        [_speed(row) for row in model["speeds"]],
    )
    yield from _table(
        ("Check", "Format"), ("Measured", "At most", ""), [_check(row) for row in model["checks"]]
    )
    texts = [text for row in model["quality"][:1] for text, _ in row["by_text"]]
    yield from _table(
        ("Clipped KL",),
        ("MB", "Read a step", "Positions", "Mean", *texts * (len(texts) > 1)),
        [_quality(row) for row in model["quality"]],
    )


def _ratio(row: Row) -> Sequence[str]:
    rates = (f"{row[key]:,.1f}" for key in ("tokens_per_s", "peer_tokens_per_s"))
    ratio = _ranged(row["ratio"], ".2f") + "*" * (not row["interleaved"])
    label = ", ".join(filter(None, (row["format"], row["setting"])))
    return row["title"], label, _side(row["peer"]), *rates, ratio, _rounds(row["ratio"])


def _speed(row: Row) -> Sequence[str]:
    share, rate = row.get("share_of_limit"), row["tokens_per_s"]
    limit = f"{_ranged(share, '.0%')} of {row['limited_by']}" if share else ""
    return row["title"], _side(row), _ranged(rate, ",.1f"), _rounds(rate), limit


def _check(row: Row) -> Sequence[str]:
    cells = row["title"], row["format"], _ranged(row["value"], row["style"])
    if (target := row["target"]) is None:
        return cells
    verdict = "met" if row["value"]["median"] <= target else "MISSED"
    return *cells, format(target, row["style"]), verdict


def _quality(row: Row) -> Sequence[str]:
    sizes = (f"{row[key] / 1e6:,.1f}" if row[key] else "" for key in ("weight_bytes", "step_bytes"))
    each = [kl for _, kl in row["by_text"]] * (len(row["by_text"]) > 1)
    divergences = (f"{kl:.5f}" for kl in (row["clipped_kl"], *each))
    return _side(row), *sizes, f"{row['positions']:,}", *divergences


def _side(name: Row) -> str:
    return ", ".join(filter(None, (f"{name['engine']} {name['format']}".strip(), name["setting"])))


def _rounds(spread: Row) -> str:
    return str(len(spread["rounds"]))


def _ranged(spread: Row, style: str, scale: float = 1.0) -> str:
    median, low, high = (format(spread[key] * scale, style) for key in ("median", "min", "max"))
    return f"{median} ({low}-{high})" if len(spread["rounds"]) > 1 else median


def _table(
    names: Sequence[str], figures: Sequence[str], rows: Sequence[Sequence[str]]
) -> Iterator[Table]:
    columns = [Column(header, overflow="fold") for header in names]
    columns += [Column(header, justify="right", overflow="fold") for header in figures]
    table = Table(*columns, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*row)
    if rows:
        yield table
