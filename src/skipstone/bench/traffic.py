"""Sending a prompt file's requests to a server, at a set concurrency or arrival rate."""

import asyncio
import random
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from skipstone.client import APIError, AsyncOpenAIClient, InvalidResponseError, Result
from skipstone.datafiles.prompts import Prompt
from skipstone.types import Progress


@dataclass(frozen=True)
class Pace:
    """Exactly one of `concurrency` and `rate_per_s` is set."""

    concurrency: int | None = None  # A request starts when another ends.
    rate_per_s: float | None = None  # A request starts on time, however many are unfinished.
    seed: int = 0

    def arrivals_s(self, requests: int) -> list[float]:
        """A Poisson process, as independent users make. The first arrives at once."""
        assert self.rate_per_s is not None
        chance = random.Random(self.seed)
        gaps = (chance.expovariate(self.rate_per_s) for _ in range(requests - 1))
        return list(accumulate(gaps, initial=0.0))


@dataclass(frozen=True)
class Sent:
    line: int  # Of the prompt file.
    start_s: float  # From the start of the run, as is the next.
    end_s: float
    outcome: Result | APIError | InvalidResponseError


Job = tuple[int, Mapping[str, Any]]  # A line and its payload.


def payload_of(prompt: Prompt, raw: bool) -> dict[str, Any]:
    """Token ids have no use for a chat template, and a conversation cannot do without one."""
    if prompt.token_ids is not None:
        return {"prompt": prompt.token_ids}
    if raw and prompt.text is not None:
        return {"prompt": prompt.text}
    tools = prompt.record.get("tools")
    offered = {"tools": tools} if tools and isinstance(tools, list) else {}
    return {"messages": prompt.question(), **offered}


async def send_all(
    client: AsyncOpenAIClient, jobs: Sequence[Job], pace: Pace, progress: Progress
) -> list[Sent]:
    """The outcomes, in the order of the jobs. Nothing is retried: a failure is a finding."""
    sent: dict[int, Sent] = {}
    waiting = iter(range(len(jobs)))
    began_at = time.perf_counter()

    async def send(index: int) -> None:
        line, payload = jobs[index]
        start_s = time.perf_counter() - began_at
        outcome: Result | APIError | InvalidResponseError
        try:
            outcome = await client.complete(payload, stream=True, max_retries=0)
        except (APIError, InvalidResponseError) as error:
            outcome = error.with_traceback(None)
        sent[index] = Sent(line, start_s, time.perf_counter() - began_at, outcome)
        progress("Requests", len(sent), len(jobs))

    async def one_after_another() -> None:
        for index in waiting:
            await send(index)

    progress("Requests", 0, len(jobs))
    async with asyncio.TaskGroup() as tasks:
        if pace.concurrency is not None:
            for _ in range(min(pace.concurrency, len(jobs))):
                tasks.create_task(one_after_another())
        else:
            for index, due_s in enumerate(pace.arrivals_s(len(jobs))):
                await asyncio.sleep(began_at + due_s - time.perf_counter())
                tasks.create_task(send(index))
    return [sent[index] for index in range(len(jobs))]
