"""A few fixed cases of each target, which keep the fuzzers working. `make fuzz` runs many more."""

from random import Random

import pytest

from tests.fuzz import texts
from tests.fuzz.targets import TARGETS

SLOW = ("families", "quantized_safetensors", "training_runs")


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=pytest.mark.slow) if n in SLOW else n for n in TARGETS],
)
def test_damaged_input_is_read_or_refused(name, tmp_path, monkeypatch):
    monkeypatch.setenv("SKIPSTONE_CACHE", str(tmp_path / "cache"))
    case = TARGETS[name](tmp_path)
    for number in range(200 if hasattr(texts, name) else 12):
        case(Random(number))
