"""Stacked experts, against the indexing in transformers' own models."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from skipstone.checkpoint.reader import Checkpoint
from skipstone.graph.values import Tensor

EXPERTS, HIDDEN, INNER = 3, 10, 6


def stacks(folder, model_type, owner, **shapes):
    rng = np.random.default_rng(0)
    values = {name: rng.normal(size=(EXPERTS, *s)).astype("f2") for name, s in shapes.items()}
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    save_file({f"{owner}.{name}": v for name, v in values.items()}, folder / "model.safetensors")
    return Checkpoint(folder).tensors, *values.values()


def check(tensors, owner, expected):
    for name, values in expected.items():
        tensor = Tensor(f"{owner}.{name}", values.shape)
        np.testing.assert_array_equal(tensors.read(tensor), values, strict=True)
        part = tensors.read(tensor.take([4, 1, 2, 5]), slice(1, 4))
        np.testing.assert_array_equal(part, values[[1, 2, 5]], strict=True)
        assert part.flags.c_contiguous


@pytest.mark.parametrize("expert", range(EXPERTS))
def test_gpt_oss_stores_its_experts_transposed_and_interleaved(tmp_path, expert):
    owner = "model.layers.0.mlp.experts"
    tensors, both, both_bias, down, down_bias = stacks(
        tmp_path, "gpt_oss", owner, gate_up_proj=(HIDDEN, 2 * INNER), gate_up_proj_bias=[2 * INNER],
        down_proj=(INNER, HIDDEN), down_proj_bias=[HIDDEN],
    )  # fmt: skip
    expected = {
        "gate_proj.weight": both[expert, :, ::2].T,
        "up_proj.weight": both[expert, :, 1::2].T,
        "down_proj.weight": down[expert].T,
        "gate_proj.bias": both_bias[expert, ::2],
        "up_proj.bias": both_bias[expert, 1::2],
        "down_proj.bias": down_bias[expert],
    }
    check(tensors, f"{owner}.{expert}", expected)


@pytest.mark.parametrize("expert", range(EXPERTS))
def test_gemma_4_stores_gate_before_up(tmp_path, expert):
    tensors, both, down = stacks(
        tmp_path, "gemma4", "model.language_model.layers.0.experts",
        gate_up_proj=(2 * INNER, HIDDEN), down_proj=(HIDDEN, INNER),
    )  # fmt: skip
    gate, up = np.split(both[expert], 2)
    expected = {"gate_proj.weight": gate, "up_proj.weight": up, "down_proj.weight": down[expert]}
    check(tensors, f"model.layers.0.experts.{expert}", expected)
