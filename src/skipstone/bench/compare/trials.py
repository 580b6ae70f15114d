"""Running a comparison: which engine's trial is next, and what a trial records."""

import hashlib
import secrets
import time
from argparse import Namespace
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict
from typing import Any

import psutil

from skipstone.bench.compare.engines import SKIPSTONE, EngineLabel, EngineUnderTest, NativeEngine
from skipstone.bench.compare.peers import LlamaCppEngine
from skipstone.bench.compare.results import (
    ComparisonFile,
    Entry,
    fastest_peers,
    median_rate,
    size_class,
)
from skipstone.bench.compare.workloads import CHECKS, WORKLOADS, EngineCheck, Workload
from skipstone.bench.harness.rounds import group_by, round_order, settle, track
from skipstone.bench.harness.workloads import BatchRunner
from skipstone.bench.machine import probe_limits, roofline
from skipstone.bench.quality import open_texts
from skipstone.types import Progress

_MIN_SHARE_OF_FASTEST = 0.85  # A slower peer gets no more rounds.
_LOW_BIT_WORKLOADS = ("decode", "rows-8", "shares")  # Those formats exist for single streams.


class Comparison:
    """One run on one model. It makes only the trials that `results` lacks, unless --again."""

    def __init__(
        self,
        args: Namespace,
        engines: Sequence[EngineUnderTest],
        results: ComparisonFile,
        progress: Progress,
    ) -> None:
        self._args = args
        self._engines = engines
        self._results = results
        self._progress = progress
        self._run_id = secrets.token_hex(4)
        self._runners: dict[EngineUnderTest, BatchRunner] = {}
        self._stack = ExitStack()

    def run(self, rounds: Mapping[str, int]) -> None:
        """`rounds` names the workloads and checks to run."""
        with self._stack:
            for workloads in group_by(WORKLOADS, lambda workload: workload.shape).values():
                for index in range(max(rounds.get(workload.name, 0) for workload in workloads)):
                    self._run_round(workloads, index)
            for check in CHECKS:
                self._run_check(check, rounds.get(check.name, 0))
            if self._args.text and "quality" in rounds:
                self._score()

    def _run_round(self, workloads: Sequence[Workload], index: int) -> None:
        """`workloads` have one shape, so one trial measures them all."""
        first = workloads[0]
        due = [
            engine
            for engine in round_order(self._engines_for(first.name), index)
            if len(self._trials(first.name, engine.label)) <= index
            and not all(self._is_far_behind(engine, workload.name) for workload in workloads)
        ]
        for engine in due:  # All start first, so that a round's trials are close in time.
            self._start(engine)
        for engine in track(due, f"{first.title}, round {index + 1}", self._progress):
            self._run_trial(engine, workloads)

    def _run_trial(self, engine: EngineUnderTest, workloads: Sequence[Workload]) -> None:
        native = engine if isinstance(engine, NativeEngine) else None
        before = native and probe_limits(self._args.threads, quick=True)
        settle()
        other_s, began_at = _other_cpu_s(), time.perf_counter()
        rates = self._runners[engine](workloads[0].shape)
        seconds = time.perf_counter() - began_at
        # A server at --peer-url is not our child, so its own work would count as interference.
        other = None if self._args.peer_url else max(0.0, _other_cpu_s() - other_s) / seconds
        limits = before and before.best(probe_limits(self._args.threads, quick=True))
        entries = []
        for name, _, shape, phase in workloads:
            figures = {"seconds": seconds, "tokens_per_s": rates[phase], "other_cpu_share": other}
            entries.append(entry := self._entry(name, engine, **figures))
            if native and limits:
                bound = roofline(native.backend, limits, shape, phase)
                entry |= {"limit_tokens_per_s": bound.tokens_per_s, "limited_by": bound.limited_by}
                entry["limits"] = asdict(limits)
        self._record(entries, engine.label)

    def _is_far_behind(self, engine: EngineUnderTest, workload: str) -> bool:
        if engine.label.engine == SKIPSTONE or not (trials := self._trials(workload, engine.label)):
            return False
        fastest = fastest_peers(self._trials(workload, each.label) for each in self._engines)
        return median_rate(trials) < _MIN_SHARE_OF_FASTEST * median_rate(
            fastest[size_class(trials)]
        )

    def _run_check(self, check: EngineCheck, rounds: int) -> None:
        for engine in self._engines_for(check.name):
            missing = range(len(self._trials(check.name, engine.label)), rounds)
            if missing and isinstance(engine, NativeEngine):
                self._start(engine)
                for _ in track(missing, f"{check.name}, {engine.label}", self._progress):
                    values = check.measure(engine, probe_limits(self._args.threads, quick=True))
                    figures = dict(zip(check.figures, values, strict=True))
                    self._record([self._entry(check.name, engine, **figures)], engine.label)

    def _score(self) -> None:
        """A format is scored once, in the first of its settings."""
        formats = group_by(self._engines, lambda engine: engine.label._replace(setting=""))
        for_peers = any(isinstance(engine, LlamaCppEngine) for engine in self._engines)
        with open_texts(self._args, self._progress, for_peers=for_peers) as texts:
            tokens = repr([text.windows.tolist() for text in texts]).encode()
            digest = hashlib.sha256(tokens).hexdigest()[:12]
            for label, (engine, *_) in formats.items():
                if any(score["exam"] == digest for score in self._trials("quality", label)):
                    continue
                if scores := engine.score(texts, self._progress):
                    entry = self._entry("quality", engine, exam=digest) | label._asdict()
                    stale = self._results.find(self._args.model, "quality", label)
                    self._results.add([score | entry for score in scores], stale)

    def _engines_for(self, workload: str) -> list[EngineUnderTest]:
        return [e for e in self._engines if not e.low_bit or workload in _LOW_BIT_WORKLOADS]

    def _start(self, engine: EngineUnderTest) -> None:
        if engine not in self._runners:
            self._runners[engine] = engine.start(self._stack, self._progress)

    def _trials(self, workload: str, label: EngineLabel) -> list[Entry]:
        trials = self._results.find(self._args.model, workload, label)
        return [trial for trial in trials if trial["run"] == self._run_id or not self._args.again]

    def _entry(self, workload: str, engine: EngineUnderTest, **figures: Any) -> Entry:
        facts = {"model": self._args.model, "workload": workload, **engine.label._asdict()}
        return {**facts, "small": engine.low_bit, "run": self._run_id, **figures}

    def _record(self, entries: Sequence[Entry], label: EngineLabel) -> None:
        """With --again, an engine's earlier trials go only once a new one stands in their place."""
        earlier = [t for e in entries for t in self._results.find(e["model"], e["workload"], label)]
        stale = [trial for trial in earlier if self._args.again and trial["run"] != self._run_id]
        self._results.add(entries, stale)


def _other_cpu_s() -> float:
    """CPU time that went neither to this process nor to its children, and so disturbed them."""
    times = psutil.cpu_times()
    busy_s = times.user + times.nice + times.system + getattr(times, "steal", 0.0)
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with suppress(psutil.Error):
            own = process.cpu_times()
            busy_s -= own.user + own.system + own.children_user + own.children_system
    return busy_s
