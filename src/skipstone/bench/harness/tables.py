"""Printing a report for people. A table shows nothing that the report's JSON lacks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from rich import box
from rich.console import Console
from rich.table import Column, Table

from skipstone.bench.harness.results import Report
from skipstone.bench.harness.rounds import Spread

Drawing: TypeAlias = Iterator[str | Table]

# The heading shows those of these keys that a report has.
_HEADING_KEYS = ("model", "url", "quantization", "isa", "threads", "rounds")


def print_report(
    report: Report, draw: Callable[[Report], Drawing], escape: Callable[[str], str]
) -> None:
    """`escape` makes text from a user, a file or a server safe for the terminal."""
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = max(console.width, 150)
    report = _escape_all(report, escape)
    console.print("{cpu}, {logical_cpus} logical CPUs".format_map(report["hardware"]), style="bold")
    console.print(", ".join(f"{key}: {report[key]}" for key in _HEADING_KEYS if key in report))
    for part in draw(report):
        if isinstance(part, str) or part.row_count:
            console.print(part)
    for paragraph in report["method"]:
        console.print(paragraph, style="dim", width=100)


def new_table(
    *headers: str, rows: Iterable[Sequence[str]] = (), labels: int = 1, markdown: bool = False
) -> Table:
    """The first `labels` columns hold text, and the rest hold figures."""
    columns = [Column(header, overflow="fold") for header in headers]
    for column in columns[labels:]:
        # A Markdown table is too wide for most terminals, and a figure must never be cut short.
        column.justify, column.no_wrap = "right", not markdown
    style = box.MARKDOWN if markdown else box.SIMPLE_HEAD
    table = Table(*columns, box=style, pad_edge=markdown, collapse_padding=not markdown)
    for row in rows:
        table.add_row(*row)
    return table


def format_spread(spread: Spread, style: str, scale: float = 1.0) -> str:
    """The median, with the range if there were several rounds."""
    median, low, high = (format(spread[key] * scale, style) for key in ("median", "min", "max"))
    return f"{median} ({low}-{high})" if len(spread["rounds"]) > 1 else median


def format_mb(size: float | None) -> str:
    return "-" if size is None else f"{size / 1e6:,.1f}"


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def _escape_all(value: Any, escape: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {escape(key): _escape_all(item, escape) for key, item in value.items()}
    if isinstance(value, list):
        return [_escape_all(item, escape) for item in value]
    return escape(value) if isinstance(value, str) else value
