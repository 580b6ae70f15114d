"""A comparison's turns, in a file that later runs add to, and the figures drawn from them."""

import json
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeAlias

from skipstone.bench.compare.checks import CHECKS
from skipstone.bench.compare.engines import SKIPSTONE, Name
from skipstone.bench.harness.results import FORMAT_VERSION, BenchError, Report, replacing, spread
from skipstone.bench.harness.workloads import WORKLOADS

# One side's turn at a workload or a check, or its score on a text; see docs/formats.md.
Entry: TypeAlias = dict[str, Any]
_DAMAGE = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)


class Results:
    """Written out after every change, so that an interrupted run loses only its last turn."""

    def __init__(self, file: Path, report: Report) -> None:
        self.file = file
        self.report = report

    @classmethod
    def read(cls, file: Path) -> Self:
        try:
            report = json.loads(file.read_bytes())
            if (report["benchmark"], report["format_version"]) != ("compare", FORMAT_VERSION):
                raise ValueError("it is of another benchmark or version")
            results = cls(file, report)
            results.summarize()
            results.conditions()
        except OSError as error:
            raise BenchError(f"Cannot read {file}: {error.strerror}. Check --output.") from error
        except _DAMAGE as error:
            raise BenchError(
                f"{file} does not hold this version's results ({error!r}). It has been left as it "
                "is; give --output another name."
            ) from error
        return results

    @classmethod
    def continued(cls, file: Path, fresh: Report) -> Self:
        """The file's results, if they were taken under the conditions of `fresh`; or new ones."""
        results = cls(file, fresh | {"entries": []})
        if file.exists():
            now, results = results.conditions(), cls.read(file)
            if (then := results.conditions()) != now:
                raise BenchError(
                    f"{file} was measured on {then}, and this run is on {now}. Give --output "
                    "another name."
                )
            results.report["method"] = list(
                dict.fromkeys(results.report["method"] + fresh["method"])
            )
        results.save()
        return results

    def conditions(self) -> str:
        return "{hardware[cpu]}, {isa} kernels, threads {threads}".format_map(self.report)

    def of(self, model: str, workload: str, name: Name) -> list[Entry]:
        return [
            entry
            for entry in self.report["entries"]
            if (entry["model"], entry["workload"], _name(entry)) == (model, workload, name)
        ]

    def add(self, entries: Iterable[Entry], replaced: Sequence[Entry] = ()) -> None:
        kept = [entry for entry in self.report["entries"] if entry not in replaced]
        self.report["entries"] = [*kept, *entries]
        self.save()

    def save(self) -> None:
        self.summarize()
        try:
            with replacing(self.file) as partial:
                partial.write_text(json.dumps(self.report, indent=1, allow_nan=False))
        except OSError as error:
            raise BenchError(
                f"Cannot write {self.file}: {error.strerror}. Check --output."
            ) from error

    def summarize(self) -> None:
        by_model = _grouped(self.report["entries"], lambda entry: entry["model"])
        self.report["models"] = [{"model": m, **_summary(each)} for m, each in by_model.items()]


def _summary(entries: Sequence[Entry]) -> dict[str, Any]:
    by_workload = _grouped(entries, lambda entry: entry["workload"])
    speeds, ratios, checks = [], [], []
    for workload in WORKLOADS:
        sides = _grouped(by_workload[workload.name], _name)
        facts = {"workload": workload.name, "title": workload.title}
        speeds += [facts | _speed(name, turns) for name, turns in sides.items()]
        ratios += [facts | row for row in _ratios(sides)]
    for check in CHECKS:
        for name, turns in _grouped(by_workload[check.name], _name).items():
            for key, figure in check.figures.items():
                value = spread([float(turn[key]) for turn in turns])
                facts = {"workload": check.name, "figure": key, "format": name.format}
                checks.append({**facts, **vars(figure), "value": value})
    disturbed = [e["other_cpu_share"] for e in entries if e.get("other_cpu_share") is not None]
    probes = [entry["limits"] for entry in entries if "limits" in entry]
    rates = _grouped(
        (pair for each in probes for pair in each["macs_per_s"].items()), lambda pair: pair[0]
    )
    return {
        "speeds": speeds,
        "ratios": ratios,
        "checks": checks,
        "quality": _quality(by_workload["quality"]),
        "read_bytes_per_s": spread([p["read_bytes_per_s"] for p in probes]) if probes else None,
        "macs_per_s": {kind: spread([rate for _, rate in each]) for kind, each in rates.items()},
        "other_cpu_share": spread(disturbed) if disturbed else None,
    }


def _speed(name: Name, turns: Sequence[Entry]) -> dict[str, Any]:
    row: dict[str, Any] = {**name._asdict(), "tokens_per_s": spread(_rates(turns))}
    if "limit_tokens_per_s" in turns[-1]:  # Only the native back end has one.
        row["share_of_limit"] = spread([t["tokens_per_s"] / t["limit_tokens_per_s"] for t in turns])
        row["limited_by"] = turns[-1]["limited_by"]
    return row


def _ratios(sides: Mapping[Name, Sequence[Entry]]) -> Iterable[dict[str, Any]]:
    """Each of Skipstone's formats over the fastest peer in each format of about its size."""
    peers = [name for name in sides if name.engine != SKIPSTONE]
    for name, ours in sides.items():
        if name.engine != SKIPSTONE:
            continue
        alike = [peer for peer in peers if rivalry(sides[peer][0])[0] == rivalry(ours[0])[0]]
        for rivals in _grouped(alike, lambda peer: rivalry(sides[peer][0])).values():
            fastest = max(rivals, key=lambda peer: median_rate(sides[peer]))
            pairs = list(zip(ours, sides[fastest], strict=False))
            yield {
                **name._asdict(),
                "peer": fastest._asdict(),
                "tokens_per_s": median_rate(ours),
                "peer_tokens_per_s": median_rate(sides[fastest]),
                "ratio": spread([a["tokens_per_s"] / b["tokens_per_s"] for a, b in pairs]),
                "interleaved": all(a["run"] == b["run"] for a, b in pairs),
            }


def rivalry(turn: Entry) -> tuple[bool, str]:
    """Peers compete with all of 8 bits or more, or with those that have their own small format."""
    return turn["small"], turn["format"] if turn["small"] else ""


def median_rate(turns: Sequence[Entry]) -> float:
    return statistics.median(_rates(turns))


def _quality(scores: Sequence[Entry]) -> list[dict[str, Any]]:
    """Only scores on the texts that were used last can stand side by side."""
    current = [score for score in scores if score["exam"] == scores[-1]["exam"]]
    return [
        {
            **name._asdict(),
            "weight_bytes": each[0]["weight_bytes"],
            "step_bytes": each[0]["step_bytes"],
            "positions": sum(score["positions"] for score in each),
            "clipped_kl": statistics.fmean(score["clipped_kl"] for score in each),
            "by_text": [[score["text"], score["clipped_kl"]] for score in each],
        }
        for name, each in _grouped(current, _name).items()
    ]


def _rates(turns: Sequence[Entry]) -> list[float]:
    return [float(turn["tokens_per_s"]) for turn in turns]


def _name(entry: Entry) -> Name:
    return Name(entry["engine"], entry["format"], entry["setting"])


def _grouped(items: Iterable[Any], key: Callable[[Any], Any]) -> defaultdict[Any, list[Any]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups
