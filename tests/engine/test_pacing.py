"""A long prompt beside streams, on a simulated clock that the engine must learn from scratch."""

import random
from types import SimpleNamespace

import pytest

from skipstone.engine import core
from skipstone.engine.cost import CostModel, attended_pairs
from skipstone.engine.scheduler import SchedulerLimits
from skipstone.speculate.speculator import Speculator
from tests.engine.driver import Driver
from tests.fake_backend import FakeBackend

LONG_PROMPT = list(random.Random(0).randbytes(4000))


class Machine(FakeBackend):
    """Costs like those of a 360M model on two slow cores, where a step's first 4 rows are free."""

    def __init__(self, row_s):
        super().__init__(max_model_len=8192, kv_tokens=16384)
        self.row_s, self.now, self.steps_s = row_s, 0.0, []
        self._noise = random.Random(1)

    def forward(self, spans, taps=()):
        rows = sum(len(span.tokens) for span in spans)
        pairs = sum(attended_pairs(span.start, len(span.tokens)) for span in spans)
        step_s = 0.02 + self.row_s * max(0, rows - 4) + 0.8e-6 * pairs
        self.steps_s.append(step_s * self._noise.uniform(0.9, 1.1))
        self.now += self.steps_s[-1]
        return super().forward(spans, taps)


@pytest.fixture
def start(monkeypatch):
    def start(row_s, speculate=False):
        machine = Machine(row_s)
        monkeypatch.setattr(core, "time", SimpleNamespace(perf_counter=lambda: machine.now))
        return Driver(
            machine,
            drafter=Speculator(machine) if speculate else None,
            step_ms=SchedulerLimits.step_ms,
        )

    return start


def read_long_prompt(driver):
    """The time of each step, until the prompt has been read."""
    before = len(driver.backend.steps_s)
    request_id = driver.add(LONG_PROMPT, max_tokens=1)
    while not driver.deltas[request_id]:
        driver.step()
    return driver.backend.steps_s[before:]


@pytest.mark.parametrize("row_s", [0.003, 0.006])
@pytest.mark.parametrize(
    ("streams", "prompt_len", "lead"), [(1, 1, 1), (1, 30, 5), (1, 300, 60), (4, 1, 20)]
)
def test_streams_keep_their_pace_and_the_prompt_most_of_its_rate(
    start, row_s, streams, prompt_len, lead
):
    solo_s = sum(read_long_prompt(start(row_s)))
    driver = start(row_s)
    for index in range(streams):  # One by one, which teaches the engine that rows cost nothing.
        driver.add([index] * prompt_len, max_tokens=4000)
        driver.step(lead)
    steps_s = read_long_prompt(driver)
    assert max(steps_s) < 0.15
    assert solo_s / sum(steps_s) > 0.7


def test_a_stream_that_joins_a_lone_prompt_waits_under_a_second_and_then_keeps_its_pace(start):
    driver = start(0.003)
    prompt = driver.add(LONG_PROMPT, max_tokens=1)
    driver.step(20)
    stream = driver.add([1] * 20, max_tokens=4000)
    driver.step()
    assert driver.deltas[stream]
    while not driver.deltas[prompt]:
        driver.step()
    assert max(driver.backend.steps_s[:21]) < 1
    assert max(driver.backend.steps_s[21:]) < 0.15


def test_speculation_and_the_scheduler_learn_from_the_same_passes(start):
    def run(row_s):
        driver = start(row_s, speculate=True)
        driver.backend.sampler.script = lambda history: random.Random(len(history)).randrange(3)
        for index in range(4):
            driver.add([index], max_tokens=4000)
        driver.step(100)
        drafted = driver.engine.stats().draft_tokens
        request_id = driver.add(LONG_PROMPT[:600], max_tokens=1)
        while not driver.deltas[request_id]:
            driver.step()
        assert max(driver.backend.steps_s[100:]) < 0.15
        return drafted

    assert run(row_s=0.0001) > 4 * run(row_s=0.006)


def test_decoding_without_speculation_runs_no_update_of_the_cost_model(start, monkeypatch):
    monkeypatch.setattr(CostModel, "_learn", lambda *_, **__: pytest.fail("NumPy ran in a step"))
    assert start(0.003).run([1] * 300, max_tokens=100).usage.completion_tokens == 100
