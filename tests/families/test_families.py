"""Every family computes what transformers does, and keeps its bits."""

import random
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from skipstone import _core
from tests.families.catalog import FAMILIES, Family, reference_model
from tests.native.harness import log_softmax, mean_kl, native_logits, random_tokens
from tests.test_identical_bits import Subject

# Past every window and the 256 positions of attention's first block, and ending inside a page.
TOKENS = random_tokens(300)
CLOSE = 0.002  # The mean error of a log-probability. What remains is the int16 of the KV cache.


@dataclass
class Case:
    family: Family
    folder: Path
    logits: np.ndarray

    def errors(self, logits):
        """Each position's mean error in log-probability."""
        return np.abs(log_softmax(logits) - log_softmax(self.logits)).mean(-1)


@pytest.fixture(scope="module", params=FAMILIES)
def case(request, family_model):
    import torch

    family, folder = FAMILIES[request.param], family_model(request.param)
    with torch.inference_mode():
        output = reference_model(family, folder)(torch.tensor([TOKENS]), use_cache=False)
    return Case(family, folder, output.logits[0].numpy())


def test_it_matches_transformers(case):
    errors = case.errors(native_logits(case.folder, TOKENS, threads=1))
    assert errors.mean() < CLOSE
    assert errors.max() < 0.01


def test_q8_stays_close(case):
    logits = native_logits(case.folder, TOKENS, "q8", threads=1)
    assert 0 < mean_kl(case.logits, logits) < case.family.q8_kl


def test_it_keeps_its_bits_when_everything_changes_at_once(case):
    """The slow tests of tests/test_identical_bits.py change one thing at a time."""
    subject = Subject(case.folder, "q8")
    drafter = subject.drafter(0, random.Random(0))
    with subject.engine(threads=2, max_rows=17, kv_cache_tokens=256, drafter=drafter) as driver:
        subject.check(driver, 0, stagger=2)
        assert driver.engine.stats().preemptions
    with subject.engine(threads=1, isa=_core.supported_isas()[0]) as driver:
        subject.check(driver, 0)
        assert any(result.usage.cached_tokens for result in subject.check(driver, 0))
