"""Decoding with speculation beside decoding without it, and beside peers, on real prompts."""

import secrets
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from skipstone.bench.harness.model import prepare_model
from skipstone.bench.harness.results import BenchError, Report, Subject, new_report, settle, spread
from skipstone.bench.harness.servers import (
    Address,
    run_server,
    skipstone_command,
    split_server_command,
)
from skipstone.bench.harness.streams import stream_completions
from skipstone.bench.speculation import tasks
from skipstone.bench.speculation.tasks import Task
from skipstone.chat.prompt import Chat
from skipstone.chat.template import ChatTemplate
from skipstone.text.tokenizer import Tokenizer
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
_OFF = "off"
_LOOPS, _NOT_COPIES = "loops", "did not copy"


@dataclass(frozen=True, kw_only=True)
class Settings:
    speculate: Sequence[str]  # A side for each.
    peer_commands: Sequence[str]
    streams: Sequence[int]
    prompts: int  # In a row, rounded up to whole batches.
    max_tokens: int
    temperature: float
    keep_history: bool


@dataclass(frozen=True)
class _Run:
    """One batch on one server."""

    texts: list[str]
    tokens: int
    seconds: float


@dataclass
class _Bench:
    servers: Mapping[str, Address]
    settings: Settings
    chat: Chat
    max_model_len: int
    # By group and streams, each batch's runs.
    rows: dict[tuple[str, int], list[dict[str, _Run]]] = field(default_factory=dict)
    copied: list[float] = field(default_factory=list)
    _turns: int = 0

    def measure(self, group: str, pool: Iterator[Task], streams: int) -> None:
        row_salt, aside = secrets.token_hex(8), list[Task]()
        self.rows[group, streams] = []
        while len(self.rows[group, streams]) * streams < self.settings.prompts:
            salt = row_salt if self.settings.keep_history else secrets.token_hex(8)
            if len(batch := self._gather(pool, streams, aside)) < streams:
                break
            self._compare(group, batch, salt)
        for task in aside:
            self._compare(group, [task], secrets.token_hex(8))

    def _gather(self, pool: Iterator[Task], streams: int, aside: list[Task]) -> list[Task]:
        """A batch's time cannot be divided among its replies, so those to set apart go first."""
        batch: list[Task] = []
        while more := list(islice(filter(self._fits, pool), streams - len(batch))):
            # Under another salt, or the timed run would find its pages already touched.
            texts = self._run(_OFF, more, secrets.token_hex(8)).texts if streams > 1 else None
            for at, task in enumerate(more):
                (aside if texts and _apart(task, texts[at]) else batch).append(task)
        return batch

    def _compare(self, group: str, batch: list[Task], salt: str) -> None:
        self._turns += 1
        sides = list(self.servers)[:: 1 if self._turns % 2 else -1]
        for side in sides:
            self._run(side, batch, salt, max_tokens=1)
        runs = {side: self._run(side, batch, salt) for side in sides}
        for side in self.settings.speculate:
            if runs[side].texts != runs[_OFF].texts:
                raise BenchError(f"Speculating with {side} changed a reply. Please report this.")
        if len(batch) == 1:
            texts = [run.texts[0] for run in runs.values()]
            group = next(filter(None, (_apart(batch[0], text) for text in texts)), group)
        if group == tasks.COPY:
            pairs = zip(batch, runs[_OFF].texts, strict=True)
            self.copied += [tasks.copied_share(task.passage or "", text) for task, text in pairs]
        self.rows.setdefault((group, len(batch)), []).append(
            {side: runs[side] for side in self.servers}
        )

    def _run(self, side: str, batch: list[Task], salt: str, max_tokens: int | None = None) -> _Run:
        address = self.servers[side]
        body = {
            "model": address.model_id(),
            "max_tokens": max_tokens or self.settings.max_tokens,
            "temperature": self.settings.temperature,
            "seed": 1,
            "cache_salt": salt,
            "fast_forward": side != _OFF,
        }
        bodies = [{**body, "prompt": self._encode(task), **_format(task)} for task in batch]
        settle()
        replies = stream_completions(address, bodies)
        if not all("completion_tokens" in reply.usage for reply in replies):
            raise BenchError(f"{address.label} sent no token counts. It must stream with usage.")
        ends = [reply.chunks[-1][0] for reply in replies if reply.chunks] or [time.perf_counter()]
        return _Run(
            ["".join(text for _, text in reply.chunks) for reply in replies],
            sum(reply.usage["completion_tokens"] for reply in replies),
            max(ends) - replies[0].sent_at,
        )

    def _encode(self, task: Task) -> list[int]:
        messages = [part for part in task.prompt if isinstance(part, dict)]
        if messages:
            return self.chat.encode(messages)
        return [part for part in task.prompt if isinstance(part, int)]

    def _fits(self, task: Task) -> bool:
        return len(self._encode(task)) + self.settings.max_tokens <= self.max_model_len


def bench_speculation(
    subject: Subject, groups: Mapping[str, Sequence[Task]], settings: Settings, progress: Progress
) -> Report:
    commands = {
        side: skipstone_command(subject, "--speculate", side)
        for side in (_OFF, *settings.speculate)
    }
    peers = {f"peer {n}": command for n, command in enumerate(settings.peer_commands, 1)}
    commands |= {side: split_server_command(line) for side, line in peers.items()}
    facts = prepare_model(subject, progress)
    chat = Chat(ChatTemplate.load(facts.folder), Tokenizer.load(facts.folder))

    with ExitStack() as stack:
        servers = {}
        for side, command in commands.items():
            address = servers[side] = stack.enter_context(run_server(side, command)).address
            warm_up = {"model": address.model_id(), "max_tokens": 24, "ignore_eos": True}
            stream_completions(address, [{**warm_up, "prompt": facts.words.prompt(16)}])
        bench = _Bench(servers, settings, chat, facts.max_model_len)
        for done, (group, listed) in enumerate(groups.items()):
            progress("Measuring", done, len(groups))
            pool = iter(listed)
            for streams in settings.streams:
                bench.measure(group, pool, streams)
        progress("Measuring", len(groups), len(groups))

    rows = sorted(bench.rows.items(), key=lambda item: item[0][0] in (_LOOPS, _NOT_COPIES))
    return new_report(
        "speculation",
        _METHOD,
        model=subject.model,
        quantization=subject.quantization,
        isa=facts.isa,
        threads=facts.threads,
        max_tokens=settings.max_tokens,
        temperature=settings.temperature,
        keep_history=settings.keep_history,
        sides=list(servers),
        peers=peers,
        copied_share=spread(bench.copied) if bench.copied else None,
        rows=[_summarize(group, streams, runs) for (group, streams), runs in rows],
    )


def _format(task: Task) -> dict[str, Any]:
    if task.schema is None:
        return {}
    wrapped = {"type": "json_schema", "json_schema": {"name": "answer", "schema": task.schema}}
    return {"response_format": wrapped, "json_schema": task.schema}  # The second is llama.cpp's.


def _apart(task: Task, reply: str) -> str | None:
    if tasks.loops(reply):
        return _LOOPS
    return _NOT_COPIES if task.passage and not tasks.is_copy(task.passage, reply) else None


def _summarize(group: str, streams: int, batches: list[dict[str, _Run]]) -> dict[str, Any]:
    runs = defaultdict(list)
    for batch in batches:
        for side, run in batch.items():
            runs[side].append(run)

    def rate(*chosen: _Run) -> float:
        return sum(run.tokens for run in chosen) / sum(run.seconds for run in chosen)

    sides = {
        side: {
            "tokens": sum(run.tokens for run in own),
            "tokens_per_s": rate(*own),
            "ratio": rate(*own) / rate(*runs[_OFF]),
            "batch_ratios": spread(
                [rate(a) / rate(b) for a, b in zip(own, runs[_OFF], strict=True)]
            ),
        }
        for side, own in runs.items()
    }
    return {"group": group, "streams": streams, "prompts": len(batches) * streams, "sides": sides}
