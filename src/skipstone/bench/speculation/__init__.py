"""Decoding with speculation beside decoding without it, and beside peers, on real prompts."""

import secrets
import time
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, fields
from itertools import count, islice
from typing import Any, NamedTuple

from skipstone.bench.harness.model import BenchSpec, PackedModel
from skipstone.bench.harness.results import BenchError, Report, new_report
from skipstone.bench.harness.rounds import ratio_spread, round_order, settle, spread, track
from skipstone.bench.harness.servers import ServerAddress, run_server, split_server_command
from skipstone.bench.harness.streams import stream_completions
from skipstone.bench.harness.tables import Drawing, format_spread, new_table
from skipstone.bench.speculation import tasks
from skipstone.bench.speculation.tasks import PromptTask
from skipstone.chat.prompt import PromptBuilder
from skipstone.chat.template import ChatTemplate
from skipstone.datafiles.prompts import read_prompts
from skipstone.types import Progress

_METHOD = (
    "Each server first reads a batch's prompts, untimed, into its prefix cache. The batch is then "
    "sent at once and timed until its last token, so fewer streams run towards its end. Servers "
    "take turns on each batch, in an order that alternates. A rate is all of a row's tokens over "
    "all of its time; the range is of its batches' ratios. Skipstone's sides must write the same "
    "text; a peer's may differ.",
    "A server that speculates answers each prompt once. Every batch has a cache salt of its own, "
    "and so an empty lookup history, unless the history is kept, in which case a row has one.",
    "Replies in which 30% of the runs of six words are repeats count as loops, and are reported "
    "apart, as are replies that were asked to copy a passage and did not. For several streams, a "
    "run without speculation finds them first.",
    "Under a schema, `off` has fast-forward off too, so that each token takes one pass.",
)
_BASELINE = "off"
# The groups of replies that are reported apart, since their speed says nothing of their prompts'.
_LOOPS, _NOT_COPIES = "loops", "did not copy"


@dataclass(frozen=True, kw_only=True)
class SpeculationSettings:
    """The command fills each field from the flag of the same name."""

    speculate: Sequence[str]  # Values of `--speculate`. Each gets a server, as does the baseline.
    per_row: int  # Prompts for each group and number of streams, rounded up to whole batches.
    max_tokens: int
    temperature: float
    streams: Sequence[int] = (1,)
    keep_history: bool = False
    peer_command: Sequence[str] = ()


class _Trial(NamedTuple):
    """One batch on one server."""

    texts: list[str]
    tokens: int
    seconds: float


class _BatchTimer:
    """Runs batches on every server, and files their trials in `rows`."""

    def __init__(
        self,
        servers: Mapping[str, ServerAddress],
        settings: SpeculationSettings,
        model: PackedModel,
    ) -> None:
        # By group and number of streams, each batch's trials by server.
        self.rows: dict[tuple[str, int], list[dict[str, _Trial]]] = {}
        self.copied_shares: list[float] = []
        self._servers = servers
        self._settings = settings
        self._chat = PromptBuilder(ChatTemplate.load(model.folder), model.tokenizer)
        self._max_prompt_tokens = model.info.max_model_len - settings.max_tokens
        self._rounds = count()

    def measure_row(self, group: str, pool: Iterator[PromptTask], streams: int) -> None:
        row_salt, outliers = _new_salt(), list[PromptTask]()
        self.rows[group, streams] = []
        while len(self.rows[group, streams]) * streams < self._settings.per_row:
            if len(batch := self._next_batch(pool, streams, outliers)) < streams:
                break
            self._run_round(group, batch, row_salt if self._settings.keep_history else _new_salt())
        for task in outliers:
            self._run_round(group, [task], _new_salt())

    def _next_batch(
        self, pool: Iterator[PromptTask], streams: int, outliers: list[PromptTask]
    ) -> list[PromptTask]:
        """A batch's time cannot be split among its replies, so outliers are found beforehand."""
        fitting = (task for task in pool if len(self._encode(task)) <= self._max_prompt_tokens)
        batch: list[PromptTask] = []
        while more := list(islice(fitting, streams - len(batch))):
            # Under another salt, or the timed run would find these replies in the caches.
            texts = self._run(_BASELINE, more, _new_salt()).texts if streams > 1 else None
            for at, task in enumerate(more):
                (outliers if texts and _outlier_group(task, texts[at]) else batch).append(task)
        return batch

    def _run_round(self, group: str, batch: list[PromptTask], salt: str) -> None:
        order = round_order(self._servers, next(self._rounds))
        for name in order:  # An untimed prefill.
            self._run(name, batch, salt, max_tokens=1)
        trials = {name: self._run(name, batch, salt) for name in order}
        for name in self._settings.speculate:
            if trials[name].texts != trials[_BASELINE].texts:
                raise BenchError(f"Speculating with {name} changed a reply. Please report this.")
        if len(batch) == 1:
            groups = (_outlier_group(batch[0], trial.texts[0]) for trial in trials.values())
            group = next(filter(None, groups), group)
        if group == tasks.COPY:
            for task, text in zip(batch, trials[_BASELINE].texts, strict=True):
                self.copied_shares.append(tasks.copied_share(task.passage or "", text))
        self.rows.setdefault((group, len(batch)), []).append(trials)

    def _run(
        self, name: str, batch: list[PromptTask], salt: str, max_tokens: int | None = None
    ) -> _Trial:
        body = {
            "max_tokens": max_tokens or self._settings.max_tokens,
            "temperature": self._settings.temperature,
            "seed": 1,
            "cache_salt": salt,
            "fast_forward": name != _BASELINE,
        }
        bodies = [{**body, "prompt": self._encode(task), **_schema_fields(task)} for task in batch]
        settle()
        replies = stream_completions(self._servers[name], bodies)
        if not all("completion_tokens" in reply.usage for reply in replies):
            raise BenchError(f"{name} sent no token counts. It must stream with usage.")
        ends = [reply.chunks[-1][0] for reply in replies if reply.chunks] or [time.perf_counter()]
        return _Trial(
            ["".join(text for _, text in reply.chunks) for reply in replies],
            sum(reply.usage["completion_tokens"] for reply in replies),
            max(ends) - replies[0].sent_at,
        )

    def _encode(self, task: PromptTask) -> list[int]:
        if messages := [part for part in task.prompt if isinstance(part, dict)]:
            return self._chat.prompt(messages).token_ids
        return [part for part in task.prompt if isinstance(part, int)]


def measure(args: Namespace, progress: Progress) -> Report:
    groups: dict[str, list[PromptTask]] = {}
    if args.prompts:
        prompts = read_prompts(args.prompts)
        groups = tasks.category_tasks(prompts)
        if passages := tasks.copy_tasks(prompts):
            groups.setdefault(tasks.COPY, passages)
    if args.schemas:
        groups |= tasks.schema_tasks(args.schemas)
    if not groups:
        raise BenchError("There is nothing to measure. Give --prompts, --schemas or both.")
    if unknown := [name for name in args.groups or () if name not in groups]:
        raise BenchError(f"There is no group {unknown[0]!r}. Choose from {', '.join(groups)}.")
    flags = {each.name: getattr(args, each.name) for each in fields(SpeculationSettings)}
    flags["speculate"] = args.speculate or ["auto"]
    chosen = {name: groups[name] for name in args.groups or groups}
    settings = SpeculationSettings(**flags)
    return measure_groups(BenchSpec.from_args(args), chosen, settings, progress)


def measure_groups(
    spec: BenchSpec,
    groups: Mapping[str, Sequence[PromptTask]],
    settings: SpeculationSettings,
    progress: Progress,
) -> Report:
    commands = {
        name: spec.serve_command("--speculate", name) for name in (_BASELINE, *settings.speculate)
    }
    peers = {f"peer {n}": command for n, command in enumerate(settings.peer_command, 1)}
    commands |= {name: split_server_command(command) for name, command in peers.items()}
    model = PackedModel(spec, progress)

    with ExitStack() as stack:
        servers = {}
        for name, command in commands.items():
            servers[name] = stack.enter_context(run_server(name, command)).address
            warm_up = {"prompt": model.prompts.token_ids(16), "max_tokens": 24, "ignore_eos": True}
            stream_completions(servers[name], [warm_up])
        timer = _BatchTimer(servers, settings, model)
        for group in track(groups, "Measuring", progress):
            pool = iter(groups[group])
            for streams in settings.streams:
                timer.measure_row(group, pool, streams)

    rows = sorted(timer.rows.items(), key=lambda item: item[0][0] in (_LOOPS, _NOT_COPIES))
    return new_report(
        "speculation",
        _METHOD,
        **model.facts,
        max_tokens=settings.max_tokens,
        temperature=settings.temperature,
        keep_history=settings.keep_history,
        sides=list(servers),
        peers=peers,
        copied_share=spread(timer.copied_shares) if timer.copied_shares else None,
        rows=[_summarize(*key, batches, list(servers)) for key, batches in rows],
    )


def draw(report: Report) -> Drawing:
    yield "Temperature {temperature:g}, at most {max_tokens:,} tokens a reply".format_map(report)
    yield from (f"{name.capitalize()}: {command}" for name, command in report["peers"].items())
    if copied := report["copied_share"]:
        yield f"Words of a copy from its passage: {format_spread(copied, '.0%')}"
    headers = ("Group", "Server", "Streams", "Prompts", "Tokens", "A second", "Ratio (range)")
    table = new_table(*headers, labels=2)
    for row in report["rows"]:
        for name, totals in row["sides"].items():
            speed = f"{totals['tokens']:,}", f"{totals['tokens_per_s']:,.1f}"
            ratio = "{ratio:.2f} ({batch_ratios[min]:.2f}-{batch_ratios[max]:.2f})"
            if name == _BASELINE:
                table.add_row(row["group"], name, str(row["streams"]), str(row["prompts"]), *speed)
            else:
                table.add_row("", name, "", "", *speed, ratio.format_map(totals))
        if not row["sides"]:
            table.add_row(row["group"], "too few prompts", str(row["streams"]))
    yield table


def _new_salt() -> str:
    return secrets.token_hex(8)


def _schema_fields(task: PromptTask) -> dict[str, Any]:
    if task.schema is None:
        return {}
    wrapped = {"type": "json_schema", "json_schema": {"name": "answer", "schema": task.schema}}
    return {"response_format": wrapped, "json_schema": task.schema}  # The second is llama.cpp's.


def _outlier_group(task: PromptTask, reply: str) -> str | None:
    if tasks.is_loop(reply):
        return _LOOPS
    return _NOT_COPIES if task.passage and not tasks.is_copy(task.passage, reply) else None


def _summarize(
    group: str, streams: int, batches: list[dict[str, _Trial]], servers: list[str]
) -> dict[str, Any]:
    def rate(*trials: _Trial) -> float:
        return sum(trial.tokens for trial in trials) / sum(trial.seconds for trial in trials)

    sides, baseline = {}, [batch[_BASELINE] for batch in batches]
    for name in servers if batches else ():
        trials = [batch[name] for batch in batches]
        sides[name] = {
            "tokens": sum(trial.tokens for trial in trials),
            "tokens_per_s": rate(*trials),
            "ratio": rate(*trials) / rate(*baseline),
            "batch_ratios": ratio_spread(map(rate, trials), map(rate, baseline)),
        }
    return {"group": group, "streams": streams, "prompts": len(batches) * streams, "sides": sides}
