"""How well a reply keeps streaming while the server reads a long prompt, and what that costs."""

import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise
from typing import NamedTuple

import httpx

from skipstone.bench.harness.model import Words, prepare_model
from skipstone.bench.harness.results import BenchError, Report, Subject, new_report, settle, spread
from skipstone.bench.harness.servers import Address, run_server, skipstone_command
from skipstone.bench.harness.workloads import Load, run_load
from skipstone.types import Progress

PROMPT_TOKENS = 4000
GAP_BUDGET_S = 0.15
LEAST_SHARE = 0.7

_STREAM_PROMPT_TOKENS = 16
_METHOD = (
    "Each round sends a new prompt of random words to /v1/completions twice: alone, and while "
    "another reply streams. Their order changes every round. A prompt's rate is its tokens over "
    "the time from sending it to its first token, and the share is the second rate over the first, "
    "within a round.",
    "A gap is the time between two of the other reply's chunks, as the client sees them, for every "
    "pair that overlaps the reading of the prompt. That reply repeats one word, so each token is a "
    "chunk. Speculation is off.",
)


class Reading(NamedTuple):
    """From sending a prompt to its first token, by `time.perf_counter`."""

    start: float
    stop: float


def bench_pacing(subject: Subject, *, rounds: int, progress: Progress) -> Report:
    facts = prepare_model(subject, progress)
    if facts.max_model_len <= PROMPT_TOKENS:
        raise BenchError(
            f"This benchmark needs a context of {PROMPT_TOKENS + 1} tokens, and the model has "
            f"{facts.max_model_len}. Use another model."
        )
    alone, beside, gaps = [], [], []
    with run_server("Skipstone", skipstone_command(subject)) as server:
        client = _Client(server.address, facts.words)
        client.read(min(PROMPT_TOKENS, 128))  # A warm-up.
        for done in range(2 * rounds):
            progress("Measuring", done, 2 * rounds)
            settle()
            if done % 4 in (0, 3):
                alone.append(_rate(client.read(PROMPT_TOKENS)))
                continue
            with client.streaming() as arrivals:
                reading = client.read(PROMPT_TOKENS)
            beside.append(_rate(reading))
            gaps.append(gaps_during(arrivals, reading))
    progress("Measuring", 2 * rounds, 2 * rounds)
    return new_report(
        "pacing",
        _METHOD,
        model=subject.model,
        quantization=subject.quantization,
        threads=facts.threads,
        isa=facts.isa,
        rounds=rounds,
        prompt_tokens=PROMPT_TOKENS,
        alone_tokens_per_s=spread(alone),
        beside_tokens_per_s=spread(beside),
        share=spread([shared / solo for shared, solo in zip(beside, alone, strict=True)]),
        least_share=LEAST_SHARE,
        median_gap_s=spread([spread(each)["median"] for each in gaps]),
        longest_gap_s=spread([max(each) for each in gaps]),
        gap_budget_s=GAP_BUDGET_S,
    )


def gaps_during(arrivals: Sequence[float], reading: Reading) -> list[float]:
    """The times between neighbouring arrivals, for those that overlap the reading at all."""
    if not arrivals or arrivals[0] > reading.start or arrivals[-1] < reading.stop:
        raise BenchError(
            "The other reply did not last for the whole of the prompt. Use a model with a longer "
            "context."
        )
    pairs = pairwise(arrivals)
    return [late - early for early, late in pairs if late > reading.start and early < reading.stop]


def _rate(reading: Reading) -> float:
    return PROMPT_TOKENS / (reading.stop - reading.start)


class _Client:
    def __init__(self, address: Address, words: Words) -> None:
        self._address = address
        self._words = words
        self._model_id = address.model_id()

    def read(self, tokens: int) -> Reading:
        [reply] = run_load(self._address, self._model_id, Load(1, tokens, 1), self._words)
        return Reading(reply.sent_at, reply.chunks[0][0])

    @contextmanager
    def streaming(self) -> Iterator[list[float]]:
        """The times of a reply's chunks, from before the block starts until after it ends."""
        arrivals: list[float] = []
        begun, enough = threading.Event(), threading.Event()
        with ThreadPoolExecutor(1) as pool:
            listener = pool.submit(self._listen, arrivals, begun, enough)
            listener.add_done_callback(lambda _: begun.set())
            try:
                begun.wait()
                yield arrivals
            finally:
                enough.set()
            listener.result()

    def _listen(
        self, arrivals: list[float], begun: threading.Event, enough: threading.Event
    ) -> None:
        address = self._address
        body = {
            "model": self._model_id,
            "prompt": self._words.prompt(_STREAM_PROMPT_TOKENS),
            "max_tokens": 2**30,  # The server stops at the end of the context.
            "temperature": 0,
            "ignore_eos": True,
            "logit_bias": {str(self._words.forced_id): 100},
            "stream": True,
        }
        url = f"http://{address.host}:{address.port}{address.api}/completions"
        try:
            with httpx.stream("POST", url, json=body, timeout=600, trust_env=False) as response:
                response.raise_for_status()
                for line in response.iter_lines():
                    if line.startswith("data: {"):
                        last = enough.is_set()  # Read first, so that the last stamp is later.
                        arrivals.append(time.perf_counter())
                        begun.set()
                        if last:
                            return
        except httpx.HTTPError as error:
            raise address.unreachable(error) from error
