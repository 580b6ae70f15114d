import random
from dataclasses import astuple

import pytest

from skipstone.engine.cost import CostModel, StepCost, attended_pairs


def seconds(cost, start, rows):
    return cost.base_s + cost.span_s(start, rows, 1)


def train(model, cost, steps, rng):
    for start, rows in steps:
        measured = seconds(cost, start, rows) * rng.uniform(0.95, 1.05)
        model.observe(rows, 1, attended_pairs(start, rows), measured)


MIXED = [(0, 512), (512, 512), (1024, 1), (0, 20), (20, 1), (2000, 16), (100, 40), (3000, 8)] * 3


@pytest.mark.parametrize(
    "truth",
    [
        StepCost(0.007, 0.0008, 1e-4, 5e-7),
        StepCost(0.1, 0.012, 1e-3, 2e-6),
        StepCost(1e-4, 1e-5, 0, 1e-7),
    ],
)
def test_it_learns_a_machine_and_remembers_it_through_a_long_reply(truth):
    model, rng = CostModel(), random.Random(0)
    train(model, truth, MIXED + [(start, 1) for start in range(2000)], rng)
    for start, rows in [(0, 64), (1500, 24), (3500, 10)]:
        assert seconds(model.fit(), start, rows) == pytest.approx(seconds(truth, start, rows), 0.15)


def test_it_follows_a_machine_that_slows_down():
    model, rng = CostModel(), random.Random(0)
    fast = StepCost(0.007, 0.0008, 1e-4, 5e-7)
    slow = StepCost(*(3 * term for term in astuple(fast)))
    train(model, fast, MIXED, rng)
    train(model, slow, [(start, 30) for start in range(0, 600, 30)], rng)
    assert seconds(model.fit(), 600, 30) == pytest.approx(seconds(slow, 600, 30), 0.15)


def test_one_stalled_step_does_not_shrink_the_chunks():
    model, truth = CostModel(), StepCost(0.007, 0.0008, 1e-4, 5e-7)
    train(model, truth, MIXED, random.Random(0))
    model.observe(30, 1, attended_pairs(0, 30), 5.0)
    assert seconds(model.fit(), 0, 30) == pytest.approx(seconds(truth, 0, 30), 0.15)


@pytest.mark.parametrize("seed", range(20))
def test_no_measurements_give_a_negative_cost(seed):
    model, rng = CostModel(), random.Random(seed)
    for _ in range(rng.randint(0, 12)):
        rows = rng.randint(1, 512)
        model.observe(rows, rng.randint(0, rows), rng.randint(1, 10**6), rng.choice([0, 1e-3, 9]))
    terms = astuple(model.fit())
    assert min(terms) >= 0
    assert 0 < sum(terms) < 1e3
