"""Telling a model's kind from its files, refusing what cannot be followed, and downloading."""

import json

import numpy as np
import pytest
from huggingface_hub import hf_hub_download, snapshot_download
from safetensors.numpy import load_file, save_file

from skipstone import ModelError, RequestError, SkipstoneError
from skipstone.checkpoint.hub import hub_cache, resolve_model
from skipstone.checkpoint.tasks import model_task
from skipstone.pooling.loading import load_pooler
from tests.checkpoint.mock_hub import REPO
from tests.checkpoint.stores import write_gguf
from tests.tiny import write_tiny_model
from tests.tiny_encoders import write_tiny_encoder
from tests.tiny_pooling import (
    MEAN,
    NORMALIZE,
    PROMPTS,
    WIDTH,
    change_json,
    dense,
    write_decoder_embedder,
    write_embedder,
    write_json,
)

MODEL_SETTINGS = "config_sentence_transformers.json"


def whole_embedder(folder, inside=""):
    stages = MEAN, dense(WIDTH, 8), NORMALIZE
    return write_embedder(
        folder, *stages, inside=inside, model=PROMPTS, transformer={"max_seq_length": 50}
    )


def test_the_task_comes_from_the_files(embedder_folder, reranker_folder, tiny_model, tmp_path):
    bare = write_decoder_embedder(tmp_path / "bare", tied=False)
    (bare / "modules.json").unlink()
    change_json(bare / "config.json", architectures=["LlamaModel"])
    damaged = write_tiny_model(tmp_path / "damaged")
    (damaged / "modules.json").write_text("[")
    tasks = {
        embedder_folder: "embed",
        reranker_folder: "score",
        tiny_model: "generate",
        write_tiny_encoder(tmp_path / "encoder"): "embed",
        write_decoder_embedder(tmp_path / "decoder"): "embed",
        bare: "embed",
        damaged: "generate",
    }
    assert {folder: model_task(folder) for folder in tasks} == tasks


def with_module(index, **changes):
    def change(folder):
        listed = json.loads((folder / "modules.json").read_text())
        listed[index] |= changes
        write_json(folder / "modules.json", listed)

    return change


def with_settings(name, **changes):
    return lambda folder: change_json(folder / name, **changes)


FAULTS = {
    r"the module 'sentence_transformers\.models\.LSTM'": with_module(
        2, type="sentence_transformers.models.LSTM"
    ),
    r"the module 'custom_st\.Transformer'": with_module(0, type="custom_st.Transformer"),
    r"the module 'pylate\.models\.Dense\.Dense'": with_module(2, type="pylate.models.Dense.Dense"),
    "Normalize', which Skipstone does not run in that place": with_module(
        1, type="sentence_transformers.models.Normalize"
    ),
    r"'\.\./x', which is not a folder inside": with_module(1, path="../x"),
    "'/etc', which is not a folder inside": with_module(0, path="/etc"),
    "must have a `type` and a `path`": with_module(1, path=None),
    "modules.json is not valid JSON": lambda folder: (folder / "modules.json").write_text("[{"),
    "1_Pooling/config.json, pooling_mode must be": with_settings(
        "1_Pooling/config.json", pooling_mode="median"
    ),
    "activation_function must be one of": with_settings(
        "2_Dense/config.json", activation_function="torch.nn.Softplus"
    ),
    "module_input_name must be": with_settings(
        "2_Dense/config.json", module_input_name="token_embeddings"
    ),
    "model_type must be": with_settings(MODEL_SETTINGS, model_type="SparseEncoder"),
    "default_prompt_name must be": with_settings(MODEL_SETTINGS, default_prompt_name="title"),
    "prompts must give each name a text": with_settings(MODEL_SETTINGS, prompts={"a": "\ud800"}),
    "max_seq_length must be": with_settings("sentence_bert_config.json", max_seq_length="50"),
    "'deberta-v2' is not supported": with_settings("config.json", model_type="deberta-v2"),
}


@pytest.mark.parametrize("message", FAULTS)
def test_what_cannot_be_followed_is_refused_by_name_before_a_download(hub, tmp_path, load, message):
    FAULTS[message](folder := whole_embedder(tmp_path / "model"))
    hub.hold(folder)
    for name in (folder, REPO):
        with pytest.raises(ModelError, match=message):
            load(name)
    assert hub.downloads == []


def test_dense_weights_must_fit_and_a_reranker_has_one_label(tmp_path, load):
    with pytest.raises(ModelError, match="takes 9 values, but the module before it gives 72"):
        load(write_embedder(tmp_path / "dense", MEAN, dense(9, 8)))
    with pytest.raises(ModelError, match="classifier with 3 labels"):
        load(write_tiny_encoder(tmp_path / "labels", labels=3))
    with pytest.raises(ModelError, match="no classifier that scores a pair"):
        load(write_embedder(tmp_path / "plain"), task="score")


def test_damaged_weights_or_a_token_with_no_row_never_give_a_vector(tmp_path, load):
    write_embedder(tmp_path, MEAN, dense(WIDTH, 8, "Identity"))
    weights = load_file(file := tmp_path / "2_Dense" / "model.safetensors")
    save_file({name: np.full_like(each, 3e38) for name, each in weights.items()}, file)
    change_json(tmp_path / "tokenizer_config.json", added_tokens_decoder={211: {"content": "<x>"}})
    with pytest.raises(SkipstoneError, match="not a number"):
        load(tmp_path).embed("a")
    with pytest.raises(RequestError, match="index 1 has the token ' <x>'"):
        load(tmp_path).embed(["a", "a <x>"])


def test_an_embedder_in_gguf_is_refused(tmp_path, load):
    for architecture, task in (("bert", "auto"), ("gemma-embedding", "auto"), ("llama", "embed")):
        (file,) = write_gguf(tmp_path / f"{architecture}.gguf", architecture=architecture)
        with pytest.raises(ModelError, match=r"not read from.*Name its safetensors checkpoint"):
            load(file, task=task)


def test_a_quantized_copy_of_a_decoder_is_still_an_embedder(tmp_path, cli, load):
    source = write_decoder_embedder(tmp_path / "source", model=PROMPTS)
    assert cli("quantize", str(source), str(tmp_path / "q8"), "--quantization", "q8")[0] == 0
    copy = load(tmp_path / "q8", quantization=None).embed("apple", prompt_name="query")
    assert copy @ load(source).embed("apple", prompt_name="query") > 0.99


@pytest.mark.parametrize("inside", ["", "0_Transformer"])
def test_a_download_has_the_modules_and_one_form_of_the_weights(
    hub, tmp_path, load, cli, monkeypatch, inside
):
    monkeypatch.setenv("SKIPSTONE_CACHE", str(tmp_path / "packed"))
    hub.hold(folder := whole_embedder(tmp_path / "model", inside))
    needed = set(hub.files)
    others = ("onnx/model.onnx", "openvino/openvino_model.bin", "2_Dense/pytorch_model.bin")
    hub.files |= dict.fromkeys((*others, f"{inside}/pytorch_model.bin".lstrip("/")), b"x")
    assert "yes, as an embedder" in cli("pull", REPO)[1]
    assert set(hub.downloads) == needed
    hub.requests.clear()
    vector = load(REPO, quantization=None).embed("a")
    (entry,) = json.loads(cli("list", "--json")[1])
    assert (entry["name"], entry["runs"], entry["packed_bytes"] > 0) == (REPO, "embedder", True)
    assert hub.requests == []
    assert cli("rm", REPO)[0] == 0
    assert json.loads(cli("list", "--json")[1]) == []
    assert not [path for path in hub_cache().glob("models--*/**/*") if path.is_file()]
    assert np.array_equal(vector, load(folder, quantization=None).embed("a"))


@pytest.mark.parametrize("lost", ["modules.json", "2_Dense/model.safetensors", MODEL_SETTINGS])
def test_a_download_that_lacks_a_modules_file_is_completed(hub, tmp_path, load, lost):
    hub.hold(folder := whole_embedder(tmp_path / "model"))
    snapshot_download(REPO, cache_dir=hub_cache(), ignore_patterns=[lost])
    expected = load(folder).embed("a", prompt_name="query")
    assert np.array_equal(load(REPO).embed("a", prompt_name="query"), expected)
    assert (resolve_model(REPO) / lost).is_file()


@pytest.mark.parametrize("has_modules", [True, False])
def test_an_encoder_that_transformers_fetched_is_checked_for_modules_once(
    hub, tmp_path, load, has_modules
):
    own = set((folder := write_tiny_encoder(tmp_path / "model")).iterdir())
    hub.hold(whole_embedder(folder) if has_modules else folder)
    for file in own:
        hf_hub_download(REPO, file.name, cache_dir=hub_cache())
    assert load(REPO).embed("a").shape == (8 if has_modules else WIDTH,)
    hub.requests.clear()
    assert (resolve_model(REPO).is_dir(), hub.requests) == (True, [])


def test_a_model_that_neither_pools_nor_generates_is_named(tmp_path):
    write_tiny_encoder(tmp_path, architectures=["BertForTokenClassification"])
    with pytest.raises(ModelError, match="is a token classifier"):
        load_pooler(tmp_path)
    change_json(write_embedder(tmp_path) / "config.json", model_type="new")
    with pytest.raises(ModelError, match=r"encoder architecture 'new' is not supported.*v2\.$"):
        load_pooler(tmp_path)


@pytest.mark.parametrize("command", ["generate", "chat", "quantize", "train"])
def test_a_command_for_generating_says_what_the_model_is(hub, cli, tmp_path, command):
    hub.hold(folder := whole_embedder(tmp_path / "model"))
    (tmp_path / "prompts.txt").write_text("Hello\n")
    rest = {
        "generate": ["--prompt", "a"],
        "quantize": [tmp_path / "out"],
        "train": ["--out", tmp_path / "out", "--prompts", tmp_path / "prompts.txt"],
    }
    for name in (folder, REPO):
        status, _, error = cli(command, str(name), *map(str, rest.get(command, [])))
        assert (status, "is an encoder" in error, "skipstone embed" in error) == (1, True, True)
    assert hub.downloads == []
