"""What the soak does to a server, and what it finds."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import count, cycle
from random import Random

from skipstone.bench.harness.results import BenchError
from skipstone.bench.soak import cases
from skipstone.bench.soak.cases import COMPLETIONS, FEATURES, Case, Json
from skipstone.bench.soak.replies import Answer, Caller

MAX_SEQUENCES = 16
MAX_QUEUE = 64
OVERLOAD = 10
# Drafts pay only in small batches, and pages run out only in large ones.
_CLIENTS = (8, 1, 12, 3)
_WAVE_S = 15
_CASES_KEPT = 4 * len(FEATURES)
# The choices of each request in the overload. Light ones would come faster than Python can send.
_HEAVY = 8
_EXAMPLES = 5
_SETTLE_S = 60.0

assert max(_CLIENTS) * cases.MOST_SEQUENCES < MAX_QUEUE  # So that a 429 in the mix is a fault.


@dataclass
class Findings:
    counts: Counter[str] = field(default_factory=Counter)
    features: Counter[str] = field(default_factory=Counter)  # Replies that were compared.
    examples: list[Json] = field(default_factory=list)
    leaked_pages: int = 0
    memory: list[tuple[float, int]] = field(default_factory=list)  # Seconds, and resident bytes.

    def judge(self, case: Case, got: Answer, expected: Answer) -> bool:
        if got == expected:
            return True
        kind = "unanswered" if not got.status else "5xx" if got.status >= 500 else "wrong"
        self.counts[kind] += 1
        if len(self.examples) < _EXAMPLES:
            self.examples.append({**vars(case), "got": vars(got), "expected": vars(expected)})
        return False


class Soak:
    """`reference` is a second server, which gets one request at a time."""

    def __init__(
        self, server: Caller, reference: Caller, seed: int, resident_bytes: Callable[[], int | None]
    ) -> None:
        self.findings = Findings()
        self._server = server
        self._reference = reference
        self._resident_bytes = resident_bytes  # None once the server has ended.
        self._rng = Random(seed)
        self._alone = asyncio.Lock()
        self._features = cycle(FEATURES)
        self._known: deque[tuple[Case, Answer]] = deque(maxlen=_CASES_KEPT)
        self._usual_s = 0.1  # What a reply took lately, so that hang-ups fall in every stage.

    async def mix(self, seconds: float, progress: Callable[[float], None]) -> None:
        """Waves of clients. After each the server is idle, and so must hold no page."""
        for _ in FEATURES:
            await self._learn()
        began = time.monotonic()
        for clients in cycle(_CLIENTS):
            until = min(time.monotonic() + min(_WAVE_S, seconds / 10), began + seconds)
            await asyncio.gather(*(self._client(until) for _ in range(clients)))
            await self._count_leaks()
            if (resident := self._resident_bytes()) is None:
                return
            self.findings.memory.append((time.monotonic() - began, resident))
            progress(min(seconds, time.monotonic() - began))
            if time.monotonic() >= began + seconds:
                return

    async def overload(self, seconds: float) -> Json:
        """Measure what the server can serve, offer it ten times that, and see it recover."""
        body = {"n": _HEAVY, "max_tokens": 32, "ignore_eos": True}
        case = cases.new_case("completions", self._rng)
        case = replace(case, feature="overload", body=case.body | body)
        expected = await self._expected(case)
        capacity = await self._capacity(case, expected, seconds / 2)
        statuses: Counter[int] = Counter()

        async def arrive() -> None:
            got = await self._server.ask(cases.varied(case, self._rng))
            statuses[got.status] += 1
            if got.status != 429:
                self.findings.judge(case, got, expected)

        async with asyncio.TaskGroup() as group:
            began = time.monotonic()
            for sent in count(1):
                group.create_task(arrive())
                await asyncio.sleep(began + sent / (OVERLOAD * capacity) - time.monotonic())
                # However slow the server is, enough must arrive to fill its queue.
                offered_s = time.monotonic() - began
                if offered_s >= seconds and sent * _HEAVY >= 8 * MAX_QUEUE:
                    break
        await self._count_leaks()
        # It takes every place in the queue, so it is refused if even one was not given back.
        whole_queue = Case("recovery", COMPLETIONS, case.body | {"n": MAX_QUEUE, "max_tokens": 1})
        recovered = await self._server.ask(whole_queue) == await self._expected(whole_queue)
        return {
            "capacity_per_s": capacity,
            "offered_per_s": sent / offered_s,
            "requests": sent,
            "served": statuses[200],
            "refused": statuses[429],
            "recovered": recovered,
            "recovery_s": time.monotonic() - began - offered_s,
        }

    async def _capacity(self, case: Case, expected: Answer, seconds: float) -> float:
        """Replies a second, with the batch always full."""
        began = time.monotonic()

        async def client() -> int:
            done = 0
            while not done or time.monotonic() - began < seconds:
                got = await self._server.ask(cases.varied(case, self._rng))
                self.findings.judge(case, got, expected)
                done += 1
            return done

        done = await asyncio.gather(*(client() for _ in range(2 * MAX_SEQUENCES // _HEAVY)))
        return sum(done) / (time.monotonic() - began)

    async def _client(self, until: float) -> None:
        rng, findings = self._rng, self.findings
        while time.monotonic() < until:
            luck = rng.random()
            if luck < 0.1:
                route, body, status = cases.bad_request(rng)
                got = await self._server.post(route, body)
                findings.counts["bad_requests"] += 1
                case = Case("bad request", route, {"bytes": repr(body[:100])})
                findings.judge(case, got, Answer(status, got.content))
                continue
            # The reference is slow, so the others go on with known cases while one client waits.
            fresh = luck > 0.85 and not self._alone.locked()
            case, expected = await self._learn() if fresh else rng.choice(self._known)
            case = cases.varied(case, rng)
            if luck < 0.25:
                share = rng.random() if luck < 0.13 else 1
                wait_s = self._usual_s * rng.random() ** 2
                await self._server.hang_up(case, share_sent=share, after_s=wait_s)
                findings.counts["hang_ups"] += 1
                continue
            began = time.monotonic()
            findings.judge(case, await self._server.ask(case), expected)
            self._usual_s = time.monotonic() - began
            findings.features[case.feature] += expected.status == 200
            findings.counts["streams"] += case.body["stream"]

    async def _learn(self) -> tuple[Case, Answer]:
        case = cases.new_case(next(self._features), self._rng)
        known = case, await self._expected(case)
        self._known.append(known)
        self.findings.counts["cases"] += 1
        return known

    async def _expected(self, case: Case) -> Answer:
        """It may be a 400, as for a chat with a model that has no template."""
        async with self._alone:
            answer = await self._reference.ask(cases.plain(case))
        if not 0 < answer.status < 500:
            raise BenchError(
                f"The reference server failed on a request that it got alone: {answer.content}. "
                f"The request was {case.route} with {case.body}."
            )
        return answer

    async def _count_leaks(self) -> None:
        """The work of clients that hung up may take a step to end."""
        deadline = time.monotonic() + _SETTLE_S
        while metrics := await self._server.metrics():
            busy = metrics["num_requests_running"] + metrics["num_requests_waiting"]
            held = int(metrics["kv_cache_pages_used"])
            if not busy or time.monotonic() > deadline:
                self.findings.leaked_pages = max(self.findings.leaked_pages, held)
                self.findings.counts["unanswered"] += int(busy)
                return
            await asyncio.sleep(0.05)
