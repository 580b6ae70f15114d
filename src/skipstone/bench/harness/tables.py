"""Reports as tables, for people. A table shows nothing that the report's JSON lacks."""

from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Column, Table

from skipstone.bench.compare.tables import draw_model
from skipstone.bench.harness.results import Report

# The lines that say what was measured, and the figures.
Drawn = tuple[list[str], RenderableType]


def print_report(report: Report, clean: Callable[[str], str]) -> None:
    """`clean` makes a name or a command that the user gave safe to print."""
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = max(console.width, 150 if report["benchmark"] == "compare" else 100)
    heading, table = _DRAW[report["benchmark"]](_cleaned(report, clean))
    hardware = report["hardware"]
    console.print(f"{hardware['cpu']}, {hardware['logical_cpus']} logical CPUs", style="bold")
    for line in heading:
        console.print(line)
    console.print(table)
    for paragraph in report["method"]:
        console.print(paragraph, style="dim")


def _machine(report: Report) -> Drawn:
    limits = report["limits"]
    table = _table("Limit", "Billions a second")
    table.add_row("Bytes read from memory", f"{limits['read_bytes_per_s'] / 1e9:,.1f}")
    for kind, rate in limits["macs_per_s"].items():
        table.add_row(f"Multiply-adds, {kind}", f"{rate / 1e9:,.1f}")
    return [_engine(limits)], table


def _compare(report: Report) -> Drawn:
    return [_engine(report)], Group(*chain.from_iterable(map(draw_model, report["models"])))


def _quality(report: Report) -> Drawn:
    headers = ("Text", "Engine", "MB", "Read a step", "Positions", "KL", "Clipped KL", "Top-1")
    table = _table(*headers, names=2)
    for text in dict.fromkeys(row["text"] for row in report["results"]):
        for index, row in enumerate(row for row in report["results"] if row["text"] == text):
            table.add_row(
                "" if index else text,
                row["engine"],
                *(
                    f"{row[k] / 1e6:,.1f}" if row[k] else "-"
                    for k in ("weight_bytes", "step_bytes")
                ),
                f"{row['positions']:,}",
                "-" if row["kl"] is None else f"{row['kl']:.3g}",
                f"{row['clipped_kl']:.5f} ± {row['clipped_kl_standard_error']:.5f}",
                f"{row['top1_agreement']:.1%}",
            )
    return [
        f"{report['model']}, in windows of {report['context']:,} tokens",
        f"Reference: {report['reference']}, in float32",
        *(f"Peer: {peer}" for peer in report["peers"]),
    ], table


def _resources(report: Report) -> Drawn:
    table = _table("Figure", "Measured", "Budget", "")
    for figure in report["figures"]:
        value, unit, budget = figure["value"], figure["unit"], figure["budget"]
        verdict = "within" if budget is None or value <= budget else "OVER"
        against = () if budget is None else (_quantity(budget, unit), verdict)
        table.add_row(figure["title"], _quantity(value, unit), *against)
    return [
        f"{report['model']}, {report['quantization']}, {_engine(report)}",
        f"Packed weights: {_quantity(report['weight_bytes'], 'bytes')}",
    ], table


def _overhead(report: Report) -> Drawn:
    table = _table("Tokens a second", "In process", "Over HTTP", "Ratio (range)", "")
    for row in report["workloads"]:
        rates = [f"{row[f'{side}_tokens_per_s']['median']:,.1f}" for side in ("in_process", "http")]
        verdict = "met" if row["ratio"]["median"] >= report["target_ratio"] else "MISSED"
        ratio = "{median:.3f} ({min:.2f}-{max:.2f})".format_map(row["ratio"])
        table.add_row(row["title"], *rates, ratio, verdict)
    return [
        f"{report['model']}, {report['quantization']}, {_engine(report)}",
        f"Rounds: {report['rounds']}. The target is a ratio of {report['target_ratio']}.",
    ], table


def _pacing(report: Report) -> Drawn:
    table = _table("Figure", "Median", "Range", "Target", "")

    def add(title: str, key: str, spell: Callable[[float], str], *against: str) -> None:
        median, low, high = (spell(report[key][mark]) for mark in ("median", "min", "max"))
        table.add_row(title, median, f"{low} to {high}", *against)

    def seconds(value: float) -> str:
        return _quantity(value, "s")

    least, budget = report["least_share"], report["gap_budget_s"]
    kept = "met" if report["share"]["median"] >= least else "MISSED"
    # A stall is felt whenever it comes, so the worst round decides.
    smooth = "met" if report["longest_gap_s"]["max"] < budget else "MISSED"
    add("Prompt alone, tokens a second", "alone_tokens_per_s", "{:,.0f}".format)
    add("Prompt beside a stream", "beside_tokens_per_s", "{:,.0f}".format)
    add("Share of its rate kept", "share", "{:.0%}".format, f"{least:.0%}", kept)
    add("The stream's usual gap", "median_gap_s", seconds)
    add("Its longest gap", "longest_gap_s", seconds, seconds(budget), smooth)
    return [
        f"{report['model']}, {report['quantization']}, {_engine(report)}",
        f"Rounds: {report['rounds']}. The prompt has {report['prompt_tokens']:,} tokens.",
    ], table


def _serve(report: Report) -> Drawn:
    marks = ("mean", "p50", "p90", "p95", "p99", "max")
    titles = ("Time to first token", "Time per output token", "Between chunks", "Whole request")
    table = _table("Milliseconds", *marks)
    for title, figures in zip(titles, report["latency"].values(), strict=True):
        table.add_row(title, *(f"{figures[m] * 1e3:,.1f}" if figures else "-" for m in marks))
    rate = report["rate_per_s"]
    pace = f"{rate:g} a second" if rate else f"{report['concurrency']} at once"
    lines = [
        f"{report['model']} at {report['url']}",
        f"Requests: {report['requests']:,}, {pace}, in {report['duration_s']:,.1f} s; "
        f"{report['requests_per_s']:,.2f} answered a second",
        "The server does not report token counts."
        if None in (report["output_tokens"], report["prompt_tokens"])
        else f"Tokens: {report['prompt_tokens']:,} in prompts ({report['cached_tokens']:,} cached) "
        f"and {report['output_tokens']:,} out, at {report['output_tokens_per_s']:,.1f} a second",
        f"The client used {report['client_cpu_share']:.1%} of a core.",
    ]
    if repeated := report["repeated_prompts"]:
        lines.append(f"Repeated prompts, which a server's cache may have helped: {repeated:,}")
    lines += [f"Failed ({e['count']:,}): {e['message'][:300]}" for e in report["errors"][:5]]
    return lines, table


def _speculation(report: Report) -> Drawn:
    table = _table(
        "Group", "Side", "Streams", "Prompts", "Tokens", "A second", "Ratio (range)", names=2
    )
    for row in report["rows"]:
        for index, (side, run) in enumerate(row["sides"].items()):
            ratio = "{:.2f} ({min:.2f}-{max:.2f})".format(run["ratio"], **run["batch_ratios"])
            table.add_row(
                "" if index else row["group"],
                side,
                *(("", "") if index else (str(row["streams"]), str(row["prompts"]))),
                f"{run['tokens']:,}",
                f"{run['tokens_per_s']:,.1f}",
                ratio if index else "",
            )
        if not row["sides"]:
            table.add_row(row["group"], "too few prompts", str(row["streams"]))
    lines = [
        f"{report['model']}, {report['quantization']}, {_engine(report)}",
        f"Temperature {report['temperature']:g}, at most {report['max_tokens']:,} tokens a reply",
        *(f"{side.capitalize()}: {command}" for side, command in report["peers"].items()),
    ]
    if copied := report["copied_share"]:
        lines.append(
            "Words of a copy from its passage: {median:.0%} ({min:.0%}-{max:.0%})".format_map(
                copied
            )
        )
    return lines, table


def _schemas(report: Report) -> Drawn:
    table = _table("Measure", "Result")

    def share(name: str, part: int, whole: int, reasons: Mapping[str, Any]) -> None:
        table.add_row(name, f"{part:,} of {whole:,}" + (f" ({part / whole:.1%})" if whole else ""))
        for reason, ids in sorted(reasons.items(), key=lambda item: -len(item[1])):
            table.add_row(f"  {reason}", f"{len(ids):,}")

    if c := report["coverage"]:
        share("Schemas compiled", c["compiled"], c["schemas"], c["refused"])
        share(
            "Valid instances accepted",
            c["valid_accepted"],
            c["valid_instances"],
            c["valid_rejected"],
        )
        share("Invalid instances accepted", len(c["invalid_accepted"]), c["invalid_instances"], {})
    if r := report["replies"]:
        share("Replies finished", r["finished"], r["replies"], r["unfinished"])
        for verdict in ("invalid", "unjudged"):
            faults = {f"{name}: {reason}": [name] for name, reason in r[verdict].items()}
            share(f"Finished replies that are {verdict}", len(faults), r["finished"], faults)
    if speed := report["speed"]:
        for name, side in speed["sides"].items():
            title = name.replace("_", " ").capitalize()
            table.add_row(f"{title}: tokens a second", f"{side['tokens_per_s'] or 0:,.1f}")
            share("  finished and valid", side["valid"], speed["replies"], {})
        table.add_row("Fast forward over one pass each", f"{speed['ratio']:.2f}")
        table.add_row("Tokens a pass", f"{speed['tokens_per_pass']:.2f}")
        table.add_row("Tokens forced", f"{speed['forced_share']:.1%}")
        table.add_row("Time on masks that no pass hid", f"{speed['unhidden_mask_share']:.2%}")
    heading = [f"{report['model']}, {report['quantization']}, threads {report['threads']}"]
    return heading + [f"Peer: {report['peer']}"] * bool(report["peer"]), table


def _soak(report: Report) -> Drawn:
    table = _table("Check", "Found", "")
    spell = {bool: lambda yes: "yes" if yes else "no", int: "{:,}".format, float: "{:+.1%}".format}
    for check in report["checks"]:
        verdict = "passed" if check["passed"] else "FAILED"
        table.add_row(check["title"], spell[type(check["value"])](check["value"]), verdict)
    replies, engine = report["replies"], report["engine"]
    heading = [
        f"{report['model']}, {report['quantization']}, {_engine(report)}",
        f"In {report['seconds']:,.0f} s: {sum(replies.values()):,} replies compared, "
        f"{report['hang_ups']:,} hang-ups and {report['bad_requests']:,} bad requests",
        ", ".join(f"{feature} {count:,}" for feature, count in replies.items()),
        f"{engine['num_preemptions']:,} preemptions, {engine['prefix_cache_hits']:,} cached tokens "
        f"and {engine['spec_decode_num_accepted_tokens']:,} drafted tokens kept",
    ]
    if load := report["overload"]:
        heading.append(
            "Overload: {offered_per_s:,.1f} requests a second against {capacity_per_s:,.1f}; "
            "idle again after {recovery_s:.1f} s".format_map(load)
        )
    return heading, table


_DRAW = {
    "soak": _soak,
    "speculation": _speculation,
    "schemas": _schemas,
    "overhead": _overhead,
    "pacing": _pacing,
    "serve": _serve,
    "machine": _machine,
    "compare": _compare,
    "quality": _quality,
    "resources": _resources,
}


def _table(*headers: str, names: int = 1) -> Table:
    """The first columns hold `names`, which may wrap. The rest hold figures, which never do."""
    columns = [Column(header, overflow="fold") for header in headers[:names]]
    columns += [Column(header, justify="right", no_wrap=True) for header in headers[names:]]
    return Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)


def _engine(facts: Mapping[str, Any]) -> str:
    return f"{facts['isa']} kernels, threads {facts['threads']}"


def _quantity(value: float, unit: str) -> str:
    if unit == "bytes":
        return f"{value / 1e6:,.1f} MB"
    if unit == "cores":
        return f"{value:.2%} of a core"
    return f"{value * 1e3:,.0f} ms"


def _cleaned(value: Any, clean: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _cleaned(item, clean) for key, item in value.items()}
    if isinstance(value, list):
        return [_cleaned(item, clean) for item in value]
    return clean(value) if isinstance(value, str) else value
