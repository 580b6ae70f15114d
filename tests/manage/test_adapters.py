"""Pulling, listing and removing LoRA adapters, and the models that are merged from them."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from skipstone.checkpoint.hub import hub_cache
from tests.checkpoint.mock_hub import REPO
from tests.checkpoint.stores import answer, contents

CONFIG = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": ["q_proj"]}


@pytest.fixture
def adapter(hub, tmp_path):
    """An adapter of REPO in a folder, which the Hub has too as o/lora."""
    (folder := tmp_path / "adapter").mkdir()
    config = CONFIG | {"base_model_name_or_path": REPO}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    name = "base_model.model.model.layers.{}.self_attn.q_proj.lora_{}.weight"
    shapes = {"A": (2, 96), "B": (96, 2)}
    tensors = {name.format(n, k): np.ones(shapes[k], "f4") for n in range(3) for k in shapes}
    save_file(tensors, folder / "adapter_model.safetensors")
    hub.other_repos["o/lora"] = {file.name: file.read_bytes() for file in folder.iterdir()}
    return folder


def test_an_adapter_brings_its_base_and_takes_the_merged_weights_along(hub, cli, listed, adapter):
    assert f"as an adapter of {REPO}" in cli("pull", "o/lora")[1]
    assert set(hub.downloads) == hub.needed | set(hub.other_repos["o/lora"])
    answer("o/lora")
    facts = {name: (entry["runs"], entry["packed_bytes"] > 0) for name, entry in listed().items()}
    assert facts == {"o/lora": ("adapter", True), REPO: ("native", False)}
    assert "packed weights" in cli("rm", "o/lora")[1]
    assert listed().keys() == {REPO}


def test_a_dry_run_downloads_neither_part(hub, cli, adapter):
    for name in ("o/lora", f"{REPO}+o/lora", adapter):
        status, out, _ = cli("pull", name, "--dry-run")
        assert (status, out.count("yes, on the native")) == (0, 1)
    assert (hub.downloads, hub_cache().exists()) == ([], False)


def test_an_adapter_that_cannot_be_honoured_downloads_nothing(hub, cli, adapter):
    config = CONFIG | {"peft_type": "IA3", "base_model_name_or_path": REPO}
    hub.other_repos["o/lora"]["adapter_config.json"] = json.dumps(config).encode()
    status, _, err = cli("pull", "o/lora")
    assert (status, "IA3" in err, "o/lora" in err, hub.downloads) == (1, True, True, [])


def test_an_adapter_whose_base_is_not_on_the_hub_can_be_forced(hub, cli, adapter):
    config = CONFIG | {"base_model_name_or_path": "runs/base"}
    hub.other_repos["o/lora"]["adapter_config.json"] = json.dumps(config).encode()
    status, _, err = cli("pull", "o/lora")
    assert (status, "runs/base" in err, err.count("--force"), hub.downloads) == (1, True, 1, [])
    assert (cli("pull", "o/lora", "--force")[0], len(hub.downloads)) == (0, 2)


def test_an_adapter_of_the_users_own_is_listed_with_its_base_and_kept(cli, listed, adapter):
    answer(adapter)
    before = contents(adapter)
    ((name, entry),) = (pair for pair in listed().items() if pair[0] != REPO)
    assert (entry["path"], entry["runs"], answer(name)) == (
        str(adapter),
        "adapter",
        answer(adapter),
    )
    assert "go with" in cli("rm", f"{REPO}+{adapter}")[2]
    assert "packed weights" in cli("rm", adapter)[1]
    assert (listed().keys(), contents(adapter)) == ({REPO}, before)
