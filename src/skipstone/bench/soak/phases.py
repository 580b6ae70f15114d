"""The soak's two phases, a mixed load and then an overload, and what they find."""

import asyncio
import time
from collections import Counter, deque
from dataclasses import replace
from itertools import count, cycle
from random import Random

from skipstone.bench.harness.results import BenchError
from skipstone.bench.soak import requests
from skipstone.bench.soak.client import SoakClient, SoakReply
from skipstone.bench.soak.requests import COMPLETIONS, Features, Json, SoakRequest
from skipstone.types import Progress

MAX_SEQUENCES = 16
MAX_QUEUE = 64
_OVERLOAD_FACTOR = 10
# Clients in each wave. Speculation runs only in small batches, and preemption only in large ones.
_CLIENTS = (8, 1, 12, 3)
_WAVE_S = 15
_KNOWN_REQUESTS_PER_FEATURE = 4
_KILL_AT = 0.1  # Of the run. It is within the warm-up, so that one process's memory is judged.
# With fewer choices a request, the overload would need more requests than Python can send.
_OVERLOAD_CHOICES = 8
_MAX_EXAMPLES = 5
_DRAIN_TIMEOUT_S = 60.0

assert max(_CLIENTS) * requests.MAX_CHOICES < MAX_QUEUE  # So that a 429 in the mix is a fault.


class Soak:
    """`reference` is a second server, which gets one request at a time."""

    def __init__(
        self, server: SoakClient, reference: SoakClient, features: Features, seed: int
    ) -> None:
        self.counts = Counter[str]()  # Of events and of faults, by their names in the report.
        self.compared = Counter[str]()  # Replies, by feature.
        self.examples: list[Json] = []  # The first requests at fault.
        self.memory: list[tuple[float, int]] = []  # Seconds, and resident bytes.
        self.image_caches: list[int] = []  # How many of those bytes the caches of images hold.
        self._server = server
        self._reference = reference
        self._rng = Random(seed)
        self._reference_lock = asyncio.Lock()
        self.features, self._feature_names = features, cycle(features)
        self._known: deque[tuple[SoakRequest, SoakReply]] = deque(
            maxlen=_KNOWN_REQUESTS_PER_FEATURE * len(features)
        )
        self._last_latency_s = 0.1  # Scales hang-ups, so that they fall in every stage of a reply.

    async def mix(self, seconds: float, progress: Progress) -> None:
        """Waves of clients. After each the server is idle, and so must hold no page."""
        for _ in self.features:
            await self._add_request()
        began = time.monotonic()
        for clients in cycle(_CLIENTS):
            until = min(time.monotonic() + min(_WAVE_S, seconds / 10), began + seconds)
            await asyncio.gather(*(self._client(until) for _ in range(clients)))
            await self._count_leaks()
            if (resident := self._server.resident_bytes()) is None:
                return
            self.memory.append((time.monotonic() - began, resident))
            metrics = await self._server.metrics()
            self.image_caches.append(int(metrics.get("image_bytes_cached", 0)))
            if not self.counts["kills"] and time.monotonic() >= began + _KILL_AT * seconds:
                await self._kill_and_restart()
            progress("Soaking", int(min(seconds, time.monotonic() - began)), int(seconds))
            if time.monotonic() >= began + seconds:
                return

    async def overload(self, seconds: float) -> Json:
        """Measure what the server can serve, offer it ten times that, and see it recover."""
        body = {"n": _OVERLOAD_CHOICES, "max_tokens": 32, "ignore_eos": True}
        request = requests.new_request("completions", self.features, self._rng)
        request = replace(request, feature="overload", body=request.body | body)
        expected = await self._expected(request)
        capacity = await self._capacity(request, expected, seconds / 2)
        statuses: Counter[int] = Counter()

        async def arrive() -> None:
            got = await self._server.send(requests.vary(request, self._rng))
            statuses[got.status] += 1
            if got.status != 429:
                self._compare(request, got, expected)

        async with asyncio.TaskGroup() as group:
            began = time.monotonic()
            for sent in count(1):
                group.create_task(arrive())
                await asyncio.sleep(began + sent / (_OVERLOAD_FACTOR * capacity) - time.monotonic())
                # However slow the server is, enough must arrive to fill its queue.
                offered_s = time.monotonic() - began
                if offered_s >= seconds and sent * _OVERLOAD_CHOICES >= 8 * MAX_QUEUE:
                    break
        await self._count_leaks()
        # This request needs the whole queue, so it is refused if even one place has leaked.
        whole_queue = SoakRequest(
            "recovery", COMPLETIONS, request.body | {"n": MAX_QUEUE, "max_tokens": 1}
        )
        recovered = await self._server.send(whole_queue) == await self._expected(whole_queue)
        return {
            "capacity_per_s": capacity,
            "offered_per_s": sent / offered_s,
            "requests": sent,
            "served": statuses[200],
            "refused": statuses[429],
            "recovered": recovered,
            "recovery_s": time.monotonic() - began - offered_s,
        }

    async def _kill_and_restart(self) -> None:
        """SIGKILL, while requests run and their pages are being written to the disk."""
        asked = [requests.vary(request, self._rng) for request, _ in self._known][-MAX_SEQUENCES:]
        running = [asyncio.create_task(self._server.send(request)) for request in asked]
        await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
        self._server.kill()
        await asyncio.wait(running)
        self._server.restart()
        self.counts["kills"] += 1

    def _compare(self, request: SoakRequest, got: SoakReply, expected: SoakReply) -> None:
        if got != expected:
            kind = "unanswered" if not got.status else "5xx" if got.status >= 500 else "wrong"
            self.counts[kind] += 1
            if len(self.examples) < _MAX_EXAMPLES:
                self.examples.append(dict(vars(request), got=vars(got), expected=vars(expected)))

    async def _capacity(self, request: SoakRequest, expected: SoakReply, seconds: float) -> float:
        """Replies a second, with the batch always full."""
        began = time.monotonic()

        async def client() -> int:
            done = 0
            while not done or time.monotonic() - began < seconds:
                got = await self._server.send(requests.vary(request, self._rng))
                self._compare(request, got, expected)
                done += 1
            return done

        done = await asyncio.gather(
            *(client() for _ in range(2 * MAX_SEQUENCES // _OVERLOAD_CHOICES))
        )
        return sum(done) / (time.monotonic() - began)

    async def _client(self, until: float) -> None:
        rng = self._rng
        while time.monotonic() < until:
            draw = rng.random()
            if draw < 0.1:
                route, body, status = requests.bad_request(rng)
                got = await self._server.post(route, body)
                self.counts["bad_requests"] += 1
                request = SoakRequest("bad request", route, {"bytes": repr(body[:100])})
                self._compare(request, got, SoakReply(status, got.content))
                continue
            # The reference is slow, so the others go on with known requests while one client waits.
            fresh = draw > 0.85 and not self._reference_lock.locked()
            request, expected = await self._add_request() if fresh else rng.choice(self._known)
            request = requests.vary(request, rng)
            if draw < 0.25:
                share = rng.random() if draw < 0.13 else 1
                wait_s = self._last_latency_s * rng.random() ** 2
                await self._server.hang_up(request, share_sent=share, after_s=wait_s)
                self.counts["hang_ups"] += 1
                continue
            began = time.monotonic()
            self._compare(request, await self._server.send(request), expected)
            self._last_latency_s = time.monotonic() - began
            self.compared[request.feature] += expected.status == 200
            self.counts["streams"] += request.body["stream"]

    async def _add_request(self) -> tuple[SoakRequest, SoakReply]:
        request = requests.new_request(next(self._feature_names), self.features, self._rng)
        known = request, await self._expected(request)
        self._known.append(known)
        self.counts["cases"] += 1
        return known

    async def _expected(self, request: SoakRequest) -> SoakReply:
        """The reference's reply, which may be a 400, as for a chat without a template."""
        async with self._reference_lock:
            reply = await self._reference.send(requests.without_fast_forward(request))
        if not 0 < reply.status < 500:
            raise BenchError(
                f"The reference server failed on a request that it got alone: {reply.content}. "
                f"The request was {request.route} with {request.body}."
            )
        return reply

    async def _count_leaks(self) -> None:
        """Wait for the server to go idle, since a hang-up takes a step to end, and count pages."""
        deadline = time.monotonic() + _DRAIN_TIMEOUT_S
        while metrics := await self._server.metrics():
            busy = metrics["num_requests_running"] + metrics["num_requests_waiting"]
            held = int(metrics["kv_cache_pages_used"])
            if not busy or time.monotonic() > deadline:
                self.counts["leaked_pages"] = max(self.counts["leaked_pages"], held)
                self.counts["unanswered"] += int(busy)
                return
            await asyncio.sleep(0.05)
