"""The bits of every vision tower's rows in each format, against digests in towers.json.

    python -m tests.pinned.test_towers

records what towers.json lacks, and never replaces an entry. The digests hold on any machine. The
pictures are made at their tiles' sizes, so that Pillow's resizing is no part of them.
"""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest

from tests.models.test_towers import edit_preprocessor, rows_of
from tests.pinned.recording import record_new_cases
from tests.tiny_vision import picture, write_vision_model

FILE = Path(__file__).with_name("towers.json")
SIZES = {"idefics3": (24, 24), "smolvlm": (26, 26), "gemma3": (48, 48), "qwen3_5": (64, 40)}
CASES = [f"{name}-{form}" for name in SIZES for form in ("none", "q8")]


def digest(case, folder):
    name, quantization = case.split("-")
    write_vision_model(name, folder)
    if name in ("idefics3", "smolvlm"):
        edit_preprocessor(folder, do_resize=False)
    rows = rows_of(folder, quantization, picture(*SIZES[name]))
    assert np.isfinite(rows).all()
    assert len(np.unique(rows)) > rows.size / 2
    return hashlib.sha256(rows.astype("<f4").tobytes()).hexdigest()


def test_every_case_is_recorded_and_none_is_dropped():
    assert set(json.loads(FILE.read_text())) == set(CASES), f"run python -m {__name__}"


@pytest.mark.parametrize("case", CASES)
def test_the_bits_are_the_recorded_ones(case, tmp_path):
    assert digest(case, tmp_path) == json.loads(FILE.read_text())[case]


if __name__ == "__main__":
    record_new_cases(FILE, CASES, digest)
