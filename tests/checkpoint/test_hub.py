"""Resolving a model's name, with the real Hub client against a small Hub on the loopback."""

import errno
import os
import random
import shutil
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, file_download, scan_cache_dir, snapshot_download

from skipstone.checkpoint.hub import fetch, hub_cache, pinned_name, resolve_model
from skipstone.checkpoint.hub.names import HubName
from skipstone.checkpoint.hub.remote import Repository
from skipstone.checkpoint.reader import Checkpoint
from skipstone.errors import ModelError
from tests.checkpoint.mock_hub import COMMIT, REPO

CACHE_VARIABLES = ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME")


def test_only_the_needed_files_are_downloaded_with_progress_in_bytes(hub):
    reports = []
    folder = resolve_model(REPO, lambda stage, done, total: reports.append((done, total)))
    assert Checkpoint(folder).tensors.has("model.norm.weight")
    assert sorted(hub.downloads) == sorted(hub.needed)
    total = sum(len(hub.files[name]) for name in hub.needed)
    assert reports == sorted(reports)
    assert reports[0][0] < total
    assert reports[-1] == (total, total)


@pytest.mark.parametrize("name", [REPO, f"{REPO}@v1", f"{REPO}@{COMMIT}"])
def test_a_cached_model_needs_neither_the_network_nor_the_client(hub, name):
    folder = resolve_model(name)
    hub.requests.clear()
    script = (
        "import sys; from skipstone.checkpoint.hub import resolve_model;"
        "print(resolve_model(sys.argv[1])); assert 'huggingface_hub' not in sys.modules"
    )
    output = subprocess.check_output([sys.executable, "-c", script, name], text=True)
    assert output.strip() == str(folder)
    assert hub.requests == []


@pytest.mark.parametrize("files_before", range(1, 7))
def test_an_interrupted_download_is_completed_on_the_next_start(hub, files_before):
    def interrupt(*_):
        if len(hub.downloads) > files_before:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        resolve_model(REPO, interrupt)
    finished = hub.downloads[:-1]
    hub.downloads.clear()
    folder = resolve_model(REPO)
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == {
        name: hub.files[name] for name in hub.needed
    }
    assert not set(hub.downloads) & set(finished)


@pytest.mark.parametrize("name", ["tokenizer.json", "generation_config.json"])
def test_a_file_that_another_program_left_out_is_fetched(hub, name):
    snapshot_download(REPO, cache_dir=hub_cache(), ignore_patterns=name)
    hub.downloads.clear()
    resolve_model(REPO)
    assert hub.downloads == [name]


def test_the_config_is_vetted_before_any_weights_are_downloaded(hub):
    def check(config):
        raise ModelError(f"no {config['model_type']} here")

    with pytest.raises(ModelError, match="no llama here"):
        resolve_model(REPO, check=check)
    assert hub.downloads == []
    assert not hub_cache().exists()


def test_a_repository_without_weights_downloads_nothing(hub):
    hub.files = {"README.md": b"", "mmproj-F16.gguf": b""}
    with pytest.raises(ModelError, match=r"has no model\.safetensors"):
        resolve_model(REPO)
    assert hub.downloads == []


def test_a_shard_that_the_repository_lacks_is_named(hub):
    del hub.files["model-00002-of-00002.safetensors"]
    with pytest.raises(ModelError, match="model-00002-of-00002"):
        resolve_model(REPO)


def test_an_unknown_model_or_revision_is_named(hub):
    with pytest.raises(ModelError, match="owner/typo is neither a folder here nor a model"):
        resolve_model("owner/typo")
    with pytest.raises(ModelError, match="no revision 'v9'"):
        resolve_model(f"{REPO}@v9")


def test_offline_mode_is_named(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match="HF_HUB_OFFLINE"):
        resolve_model(REPO)


def test_a_hub_that_cannot_be_reached_is_reported(hub):
    hub.shutdown()
    hub.server_close()
    with pytest.raises(ModelError, match="Check the connection"):
        resolve_model(REPO)


def test_a_disk_that_is_too_small_is_noticed_before_the_weights(hub, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100_000))
    with pytest.raises(ModelError, match=r"needs .* kB.* 100 kB free.*HF_HOME"):
        resolve_model(REPO)
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]


def test_a_disk_that_fills_up_is_named(hub, monkeypatch):
    def fail(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(file_download, "http_get", fail)
    with pytest.raises(ModelError, match=r"filled up.*HF_HOME"):
        resolve_model(REPO)


def test_a_folder_is_used_as_it_is(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("source", "./source/", "~/source", tmp_path / "source"):
        assert resolve_model(name) == tmp_path / "source"
    assert hub.requests == []


@pytest.mark.parametrize(
    "name", ["./typo", "/no/such", "a/b/c", "../typo", "~nobody-here/x", "a b", f"{REPO}@../x"]
)
def test_a_mistyped_path_is_not_looked_for_on_the_hub(hub, name):
    with pytest.raises(ModelError, match="There is no folder"):
        resolve_model(name)
    assert hub.requests == []


def test_a_file_is_not_a_model(tiny_model):
    with pytest.raises(ModelError, match="not a folder"):
        resolve_model(tiny_model / "model.safetensors")


@pytest.mark.parametrize("first", range(len(CACHE_VARIABLES)))
def test_the_cache_is_where_the_client_puts_it(monkeypatch, first):
    for index, variable in enumerate(CACHE_VARIABLES):
        monkeypatch.delenv(variable, raising=False)
        if index >= first:
            monkeypatch.setenv(variable, f"~/{variable}")
    script = "from huggingface_hub import constants; print(constants.HF_HUB_CACHE)"
    expected = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert str(hub_cache()) == expected.strip()


@pytest.mark.parametrize(
    "names",
    [
        ["tokenizer.model"],
        ["tekken.json"],
        ["vocab.json", "merges.txt"],
        ["tokenizer.json", "additional_chat_templates/tool_use.jinja"],
    ],
)
def test_each_form_of_tokenizer_and_template_is_downloaded(hub, names):
    del hub.files["tokenizer.json"]
    hub.files |= {name: name.encode() for name in (*names, "original/tokenizer.model")}
    folder = resolve_model(REPO)
    assert set(hub.downloads) - hub.needed == set(names) - hub.needed
    assert [(folder / name).read_text() for name in names] == names
    hub.requests.clear()
    assert (resolve_model(REPO), hub.requests) == (folder, [])


def test_a_model_without_a_tokenizer_downloads_nothing(hub):
    del hub.files["tokenizer.json"]
    with pytest.raises(ModelError, match=r"has no tokenizer\.json"):
        resolve_model(REPO)
    assert hub.downloads == []


def test_an_index_whose_shards_are_gone_gives_way_to_the_pickles(hub):
    hub.files = {name: data for name, data in hub.files.items() if "-of-" not in name}
    hub.files |= {"training_args.bin": b"d", "optimizer.pt": b"e"}
    folder = resolve_model(REPO)
    assert set(hub.downloads) - hub.needed == {"pytorch_model.bin"}
    assert not (folder / "model.safetensors.index.json").exists()


def test_an_adapter_is_downloaded_without_what_its_trainer_left(hub):
    needed = {
        "adapter_config.json": b'{"peft_type": "LORA", "r": 2, "lora_alpha": 2}',
        "adapter_model.safetensors": b"a",
        "tokenizer.json": b"t",
    }
    hub.files = needed | {"training_args.bin": b"b", "checkpoint-5/adapter_config.json": b"{ }"}
    folder = fetch(REPO)
    assert sorted(hub.downloads) == sorted(needed)
    hub.requests.clear()
    assert (fetch(REPO), hub.requests) == (folder, [])


@pytest.mark.parametrize("status", [None, 403, 416, 501])
def test_a_mirror_that_ignores_or_refuses_ranges_serves_headers_too(hub, status):
    hub.ignores_ranges = True
    hub.refuse = lambda step: status and step == "range" and (status, {})
    assert Checkpoint(resolve_model(REPO)).tensors.has("model.norm.weight")


@pytest.mark.parametrize("ignores_ranges", [False, True])
def test_a_long_header_takes_one_answer_from_a_mirror_that_ignores_ranges(hub, ignores_ranges):
    hub.files["long"], hub.ignores_ranges = random.Random(0).randbytes(2**20 + 5), ignores_ranges
    repository = Repository.look_up(HubName(REPO))
    hub.requests.clear()
    with repository.open("long") as stream:
        assert b"".join(iter(lambda: stream.read(100_000), b"")) == hub.files["long"]
    assert (len(hub.requests) == 1) == ignores_ranges


def test_a_download_needs_no_temporary_folder(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    assert Checkpoint(resolve_model(REPO)).tensors.has("model.norm.weight")
    assert not list(hub_cache().glob("skipstone-*"))


def test_a_temporary_folder_that_has_no_sparse_files_stops_no_download(hub, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "truncate", fail)
    seen = []
    resolve_model(REPO, vet=lambda pending: seen.append(pending.checkpoint.config["model_type"]))
    assert (seen, set(hub.downloads)) == (["llama"], hub.needed)


def test_a_model_in_the_cache_needs_no_file_that_earlier_releases_did_not_fetch(hub):
    later = ["added_tokens.json", "tekken.json", "additional_chat_templates/tool_use.jinja"]
    hub.files |= dict.fromkeys(later, b"{}")
    folder = snapshot_download(REPO, cache_dir=hub_cache(), ignore_patterns=later)
    hub.requests.clear()
    assert (str(resolve_model(REPO)), hub.requests) == (folder, [])


def test_a_failed_update_leaves_the_earlier_commit_in_use(hub):
    earlier, hub.commit = resolve_model(REPO), "cd" * 20
    hub.files["generation_config.json"] = b"{}"
    hub.refuse = lambda step: step == "get" and (503, {})
    with pytest.raises(ModelError, match="503"):
        fetch(REPO, update=True)
    assert resolve_model(REPO) == earlier
    hub.refuse, hub.downloads = lambda step: None, []
    later = fetch(REPO, update=True)
    assert (later.name, resolve_model(REPO)) == (hub.commit, later)
    assert hub.downloads == ["generation_config.json"]


def test_the_client_understands_the_cache_that_is_left(hub):
    resolve_model(REPO)
    cache = scan_cache_dir(hub_cache())
    ((revision,),) = (repo.revisions for repo in cache.repos)
    assert (cache.warnings, revision.refs, revision.commit_hash) == ([], {"main"}, COMMIT)


def test_a_pinned_name_has_the_commit_or_the_whole_path(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert pinned_name(f"hf.co/{REPO}@v1") == f"{REPO}@{COMMIT}"
    assert pinned_name("source") == str(tmp_path / "source")
