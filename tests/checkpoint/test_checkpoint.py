import json
import os
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from skipstone.checkpoint.reader import Checkpoint
from skipstone.errors import ModelError
from skipstone.graph.values import Tensor
from tests.tiny import DTYPES, tiny_weights, write_tiny_model

INDEX = "model.safetensors.index.json"


def refusal(folder):
    with pytest.raises(ModelError) as caught:
        Checkpoint(folder)
    return str(caught.value)


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_tensor_comes_back_as_it_was_stored(tmp_path, dtype, shards):
    checkpoint = Checkpoint(write_tiny_model(tmp_path, dtype=dtype, shards=shards))
    for name, weight in tiny_weights(checkpoint.config).items():
        assert checkpoint.tensors.encoding(Tensor(name, weight.shape)) == dtype
        np.testing.assert_array_equal(
            checkpoint.tensor(name), weight.astype(DTYPES[dtype]), strict=True
        )


@pytest.mark.parametrize(
    "options",
    [{"shards": 2}, {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}],
)
def test_transformers_reads_the_same_weights(tmp_path, options):
    from transformers import AutoModelForCausalLM

    checkpoint = Checkpoint(write_tiny_model(tmp_path, **options))
    parameters = dict(AutoModelForCausalLM.from_pretrained(tmp_path).named_parameters())
    assert parameters.keys() == tiny_weights(checkpoint.config).keys()
    for name, parameter in parameters.items():
        expected = parameter.detach().float().numpy()
        np.testing.assert_array_equal(checkpoint.tensor(name).astype(np.float32), expected)


@pytest.mark.skipif(not os.access("/proc/self/maps", os.R_OK), reason="reads Linux's /proc")
def test_the_file_does_not_stay_mapped(tmp_path):
    checkpoint = Checkpoint(write_tiny_model(tmp_path))
    tensor = checkpoint.tensor("model.embed_tokens.weight")
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
    assert tensor.shape == (301, 96)


@pytest.mark.parametrize("keep", [-1_000_000, -1, 100, 4, 0])
def test_a_truncated_file_is_named(tmp_path, keep):
    file = write_tiny_model(tmp_path, dtype="f32") / "model.safetensors"
    file.write_bytes(file.read_bytes()[:keep])
    message = refusal(tmp_path)
    assert f"{file} is truncated" in message
    assert "download the model again" in message


def test_an_absent_shard_is_named(tmp_path):
    (write_tiny_model(tmp_path, shards=3) / "model-00002-of-00003.safetensors").unlink()
    message = refusal(tmp_path)
    assert "model-00002-of-00003.safetensors is missing" in message
    assert "Download the model again" in message


def test_an_absent_tensor_is_named(tmp_path):
    weights = tiny_weights(Checkpoint(write_tiny_model(tmp_path)).config)
    del weights["model.norm.weight"]
    save_file(weights, tmp_path / "model.safetensors")
    checkpoint = Checkpoint(tmp_path)
    assert not checkpoint.tensors.has("model.norm.weight")
    with pytest.raises(ModelError, match=r"no tensor model\.norm\.weight\. Download"):
        checkpoint.require_all([Tensor("model.norm.weight", (96,))])


def test_a_misshapen_tensor_is_named_with_both_shapes(tiny_model):
    with pytest.raises(ModelError, match=r"model\.norm\.weight .* \[96\], .* \[128\]"):
        Checkpoint(tiny_model).require_all([Tensor("model.norm.weight", (128,))])


@pytest.mark.parametrize("shard", ["../other/model.safetensors", "ABSOLUTE", "..\\x", "", 7, []])
def test_a_shard_outside_the_folder_is_refused(tmp_path, shard):
    other = write_tiny_model(tmp_path / "other") / "model.safetensors"
    folder = write_tiny_model(tmp_path / "model", shards=2)
    weight_map = {"model.norm.weight": str(other) if shard == "ABSOLUTE" else shard}
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    assert "not a file inside the model's folder" in refusal(folder)


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", INDEX])
@pytest.mark.parametrize("content", [b'{"a": ', b"", b"[1]", b"\xff\xfe\xfd"])
def test_damaged_json_is_named(tmp_path, name, content):
    (write_tiny_model(tmp_path, shards=2) / name).write_bytes(content)
    assert refusal(tmp_path).startswith(str(tmp_path / name))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_by_a_windows_editor_is_read(tmp_path, encoding):
    file = write_tiny_model(tmp_path) / "config.json"
    file.write_text(file.read_text(), encoding=encoding, newline="\r\n")
    assert Checkpoint(tmp_path).config["hidden_size"] == 96


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("final.pt", "", "rename that to model.safetensors or pytorch_model.bin"),
        ("pytorch_model_fsdp_0", "", "accelerate merge-weights"),
        ("zero_to_fp32.py", "", "run its zero_to_fp32.py"),
        ("pytorch_model.bin", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("model-Q8_0.gguf", "", "GGUF"),
        ("adapter_config.json", "{}", "adapter_model.safetensors"),
        ("model.safetensors", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("README.md", "", "has no model.safetensors"),
    ],
)
def test_weights_in_another_form_get_their_own_remedy(tmp_path, name, content, expected):
    (write_tiny_model(tmp_path) / "model.safetensors").unlink()
    (tmp_path / name).write_text(content)
    assert expected in refusal(tmp_path)


def test_a_folder_that_is_no_model_is_refused(tmp_path):
    assert "has no config.json" in refusal(tmp_path)
    assert "Check the path" in refusal(tmp_path / "absent")


def test_integers_without_scales_are_refused(tmp_path):
    folder = write_tiny_model(tmp_path / "undeclared")
    save_file({"lm_head.weight": np.zeros((301, 96), np.int8)}, folder / "model.safetensors")
    with pytest.raises(ModelError, match=r"lm_head\.weight .* stored as I8"):
        Checkpoint(folder).require_all([Tensor("lm_head.weight", (301, 96))])


def test_generation_config_falls_back_on_the_end_ids_of_config(tmp_path):
    file = write_tiny_model(tmp_path, eos_token_id=[2, 7]) / "generation_config.json"
    file.write_text('{"eos_token_id": [2, 0]}')
    assert Checkpoint(tmp_path).generation_config["eos_token_id"] == [2, 0]
    file.write_text('{"temperature": 0.5}')
    expected = {"temperature": 0.5, "bos_token_id": 1, "eos_token_id": [2, 7]}
    assert Checkpoint(tmp_path).generation_config == expected
    file.unlink()
    assert Checkpoint(tmp_path).generation_config["eos_token_id"] == [2, 7]


def test_the_fingerprint_follows_config_and_weights(tmp_path):
    def fingerprint(time_ns=0, **options):
        os.utime(write_tiny_model(tmp_path, **options) / "model.safetensors", ns=(0, time_ns))
        return Checkpoint(tmp_path).fingerprint

    assert fingerprint() == fingerprint()
    others = [fingerprint(rope_theta=5.0), fingerprint(seed=1), fingerprint(time_ns=10**9)]
    assert len({fingerprint(), *others}) == 4
