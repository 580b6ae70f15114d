"""Skipstone beside its peers: whose turn is next, and what a turn records."""

import hashlib
import secrets
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field
from typing import Any

import psutil

from skipstone.bench import machine as limits
from skipstone.bench import quality
from skipstone.bench.compare import checks as steps
from skipstone.bench.compare import peers
from skipstone.bench.compare.engines import SKIPSTONE, Name, Own, Side
from skipstone.bench.compare.results import Entry, Results, median_rate, rivalry
from skipstone.bench.harness import workloads
from skipstone.bench.harness.results import Subject, settle
from skipstone.bench.harness.workloads import WORKLOADS, Load
from skipstone.bench.machine import Limits
from skipstone.types import Progress

METHOD = (
    "The sides take turns on each workload, in an order that is reversed every round. A ratio is "
    "taken within each round, against the peer with the best median; figures are medians, with "
    "the rounds' range. A peer under 85% of the fastest gets no more rounds. Skipstone runs its "
    "whole engine, with speculation off and no help from the prefix cache.",
    *workloads.METHOD,
    peers.METHOD,
    "The limit is the tighter of two bounds: the weights, keys and values to read at the memory's "
    "rate, and the multiply-adds of the matrix products and of attention at their types' rates. "
    "Those rates are the better of the engine's own probes just before and just after each turn.",
    steps.METHOD,
    *quality.METHOD,
)
_FAR_BEHIND = 0.85
_SMALL_FORMATS_RUN = ("decode", "rows-8", "shares")  # They exist for single streams.


@dataclass
class Comparison:
    """One run on one model. It takes only the turns that `results` lacks, unless `again`."""

    model: Subject
    sides: Sequence[Side]
    results: Results
    progress: Progress
    again: bool = False
    own_processes: bool = True  # Whether every side is this process or a child of it.
    _run: str = field(default_factory=lambda: secrets.token_hex(4))
    _opened: list[Side] = field(default_factory=list)
    _stack: ExitStack = field(default_factory=ExitStack)

    def measure(self, rounds: Mapping[str, int], exam: quality.Exam | None) -> None:
        """`rounds` names the workloads and checks to run."""
        with self._stack:
            for load in dict.fromkeys(w.load for w in WORKLOADS if w.name in rounds):
                self._race(load, rounds)
            for check in steps.CHECKS:
                if check.name in rounds:
                    self._check(check, rounds[check.name])
            if exam:
                self._score(exam)

    def _race(self, load: Load, rounds: Mapping[str, int]) -> None:
        shared = [workload for workload in WORKLOADS if workload.load == load]
        first, wanted = shared[0], max(rounds.get(workload.name, 0) for workload in shared)
        sides = [side for side in self.sides if not side.small or first.name in _SMALL_FORMATS_RUN]
        for index in range(wanted):
            due = [
                side
                for side in sides[:: -1 if index % 2 else 1]
                if len(self._turns(first.name, side.name)) <= index
                and not all(self._far_behind(side, w.name, sides) for w in shared)
            ]
            self._open(due)
            for done, side in enumerate(due):
                self.progress(f"{first.title}, round {index + 1}", done, len(due))
                self._take_turn(side, shared)
                self.progress(f"{first.title}, round {index + 1}", done + 1, len(due))

    def _take_turn(self, side: Side, shared: Sequence[workloads.Workload]) -> None:
        before = self._probe() if isinstance(side, Own) else None
        settle()
        other_s, began_at = _other_cpu_s(), time.perf_counter()
        rates = side.run(shared[0].load)
        seconds = time.perf_counter() - began_at
        other = max(0.0, _other_cpu_s() - other_s) / seconds if self.own_processes else None
        machine = before and before.best(self._probe())
        entries = []
        for workload in shared:
            figures = {"tokens_per_s": rates[workload.phase], "other_cpu_share": other}
            entry = self._entry(workload.name, side, seconds=seconds, **figures)
            if machine and isinstance(side, Own):
                bound = limits.bound(side.cost, machine, workload.load, workload.phase)
                entry |= {"limit_tokens_per_s": bound.tokens_per_s, "limited_by": bound.by}
                entry["limits"] = asdict(machine)
            entries.append(entry)
        self._record(entries, side.name)

    def _far_behind(self, side: Side, workload: str, sides: Sequence[Side]) -> bool:
        if side.name.engine == SKIPSTONE or not (turns := self._turns(workload, side.name)):
            return False
        others = [
            self._turns(workload, each.name) for each in sides if each.name.engine != SKIPSTONE
        ]
        rivals = [each for each in others if each and rivalry(each[0]) == rivalry(turns[0])]
        return median_rate(turns) < _FAR_BEHIND * max(map(median_rate, rivals))

    def _check(self, check: steps.Check, rounds: int) -> None:
        for side in self.sides:
            if isinstance(side, Own) and (not side.small or check.name in _SMALL_FORMATS_RUN):
                for index in range(len(self._turns(check.name, side.name)), rounds):
                    self._open([side])
                    self.progress(f"{check.name}, {side.name}", index, rounds)
                    values = check.measure(side, self._probe())
                    figures = dict(zip(check.figures, values, strict=True))
                    self._record([self._entry(check.name, side, **figures)], side.name)
                    self.progress(f"{check.name}, {side.name}", index + 1, rounds)

    def _score(self, exam: quality.Exam) -> None:
        """A format is scored once, in the first of its settings."""
        sides = {side.name._replace(setting=""): side for side in reversed(self.sides)}
        for_peers = any(isinstance(side, peers.Llama) for side in self.sides)
        with quality.open_texts(self.model, exam, for_peers, self.progress) as texts:
            tokens = repr([text.windows.tolist() for text in texts]).encode()
            digest = hashlib.sha256(tokens).hexdigest()[:12]
            for name, side in reversed(sides.items()):
                if any(score["exam"] == digest for score in self._turns("quality", name)):
                    continue
                if isinstance(side, peers.OpenVino):
                    self._open([side])
                entry = self._entry("quality", side, exam=digest) | name._asdict()
                if scores := side.score(texts, self.progress):
                    stale = self.results.of(self.model.model, "quality", name)
                    self.results.add([score | entry for score in scores], stale)

    def _open(self, sides: Sequence[Side]) -> None:
        for side in sides:
            if side not in self._opened:
                side.open(self._stack, self.progress)
                self._opened.append(side)

    def _probe(self) -> Limits:
        return limits.measure_limits(self.model.threads, 1, limits.QUICK_READ_BYTES)

    def _turns(self, workload: str, name: Name) -> list[Entry]:
        turns = self.results.of(self.model.model, workload, name)
        return [turn for turn in turns if turn["run"] == self._run or not self.again]

    def _entry(self, workload: str, side: Side, **figures: Any) -> Entry:
        facts = {"model": self.model.model, "workload": workload, **side.name._asdict()}
        return {**facts, "small": side.small, "run": self._run, **figures}

    def _record(self, entries: Sequence[Entry], name: Name) -> None:
        """With `again`, a side's earlier turns go only once a new one stands in their place."""
        earlier = [t for e in entries for t in self.results.of(e["model"], e["workload"], name)]
        self.results.add(entries, [t for t in earlier if self.again and t["run"] != self._run])


def _other_cpu_s() -> float:
    """CPU time that went neither to this process nor to its children, and so disturbed them."""
    times = psutil.cpu_times()
    busy_s = times.user + times.nice + times.system + getattr(times, "steal", 0.0)
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with suppress(psutil.Error):
            own = process.cpu_times()
            busy_s -= own.user + own.system + own.children_user + own.children_system
    return busy_s
