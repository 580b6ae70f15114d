"""Views of a checkpoint's tensors, against NumPy's indexing."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from skipstone import ModelError
from skipstone.checkpoint.reader import Checkpoint
from skipstone.graph.values import Tensor

VALUES = np.random.default_rng(0).normal(size=(8, 3, 5)).astype(np.float16)
STACK, ORDER = Tensor("stack", VALUES.shape), [6, 2, 3, 5]
VIEWS = [
    (STACK, VALUES),
    (STACK.take(range(1, 3)), VALUES[1:3]),
    (STACK.take(range(2, 7)).take(range(1, 4)), VALUES[3:6]),
    (STACK.take(range(0, 8, 2)), VALUES[::2]),
    (STACK.take(ORDER), VALUES[ORDER]),
    (STACK.take(ORDER[::-1]), VALUES[ORDER[::-1]]),
    (STACK.take(range(1, 8)).take(ORDER).take(range(1, 4)), VALUES[1:][ORDER][1:]),
    (STACK.plus(1), VALUES.astype(np.float32) + 1),
]


@pytest.fixture
def checkpoint(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({}))
    save_file({"first": VALUES[0].astype("f4"), "stack": VALUES}, tmp_path / "model.safetensors")
    return Checkpoint(tmp_path)


@pytest.mark.parametrize(("view", "expected"), VIEWS)
def test_a_view_is_read_whole_or_in_part(checkpoint, view, expected):
    assert view.shape == expected.shape
    assert checkpoint.tensors.dtype(view) == f"f{8 * expected.itemsize}"
    for part in (slice(None), slice(1, 3), slice(1, 99)):
        np.testing.assert_array_equal(
            checkpoint.tensors.read(view, part), expected[part], strict=True
        )


def test_views_have_names_of_their_own():
    assert len({view.name for view, _ in VIEWS}) == len(VIEWS)


def test_a_file_that_is_cut_short_after_it_was_opened_is_named(checkpoint, tmp_path):
    file = tmp_path / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-2])
    with pytest.raises(ModelError, match=r"model\.safetensors is truncated"):
        checkpoint.tensors.read(STACK)
