"""`skipstone rm` deletes what Skipstone made or downloaded, names it, and leaves the rest."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from filelock import FileLock
from huggingface_hub import hf_hub_download, scan_cache_dir, snapshot_download

from skipstone import LLM
from skipstone.checkpoint.hub import fetch, hub_cache, resolve_model
from skipstone.checkpoint.hub.record import RECORD
from tests.checkpoint.mock_hub import COMMIT, REPO
from tests.checkpoint.stores import answer, contents

GGUF, LATER = f"{REPO}-GGUF", "cd" * 20
SHARD = "model-00001-of-00002.safetensors"


def files_in(*folders):
    paths = (path for folder in folders for path in folder.rglob("*"))
    kept = (path for path in paths if not path.is_dir() and not path.name.endswith(".lock"))
    return {path for path in kept if path.name != "CACHEDIR.TAG"}


@pytest.fixture
def root():
    return hub_cache() / "models--owner--tiny"


def test_a_vision_tower_is_listed_and_removed_with_its_model(
    cli, listed, tmp_path, hub, vision_model
):
    hub.hold(vision_model("idefics3"))
    answer(REPO)
    packed = [file.stat().st_size for file in (tmp_path / "packed").glob("*.safetensors")]
    assert (len(packed), listed()[REPO]["packed_bytes"]) == (2, sum(packed))
    assert cli("rm", REPO)[0] == 0
    assert files_in(hub_cache(), tmp_path / "packed") == set()


def test_a_download_and_its_packed_weights_go_after_a_dry_run(cli, listed, root, tmp_path, hub):
    hub.files["chat_template.jinja"] = b""
    answer(REPO)
    answer(REPO, quantization="none")
    entry, before = listed()[REPO], contents(tmp_path)
    assert entry["removable_bytes"] == entry["file_bytes"] + entry["packed_bytes"]
    dry = cli("rm", REPO, "--dry-run")[1]
    assert contents(tmp_path) == before
    status, out, _ = cli("rm", REPO)
    assert (status, out) == (0, dry.replace("Would remove", "Removed"))
    assert (out.count("packed weights"), SHARD in out, "Left" in out) == (2, True, False)
    assert (files_in(hub_cache(), tmp_path / "packed"), root.exists()) == (set(), False)
    assert answer(REPO)


def test_another_programs_files_stay_and_are_named(hub, cli, root):
    snapshot_download(REPO, cache_dir=hub_cache(), ignore_patterns="tokenizer.json")
    theirs = files_in(hub_cache())
    resolve_model(REPO)
    removed, _, left = cli("rm", REPO)[1].partition("Left")
    assert (len(removed.splitlines()), "tokenizer.json" in removed) == (2, True)
    assert "not downloaded by Skipstone" in left
    assert SHARD in left
    assert files_in(hub_cache()) == theirs
    assert scan_cache_dir(hub_cache()).warnings == []


def test_a_file_that_was_written_again_since_is_not_skipstones(cli, root):
    blob = (resolve_model(REPO) / SHARD).resolve()
    os.utime(blob, (1, 1))
    assert "another program's data" in cli("rm", REPO)[1]
    assert files_in(root) == {blob}


@pytest.mark.parametrize("ours_first", [True, False])
def test_a_blob_that_another_programs_snapshot_links_to_stays(hub, cli, ours_first):
    def theirs():
        return hf_hub_download(REPO, SHARD, revision="v1", cache_dir=hub_cache())

    steps = [lambda: resolve_model(REPO), theirs]
    for step, hub.commit in zip(steps if ours_first else steps[::-1], (COMMIT, LATER), strict=True):
        step()
    assert "shared with another revision" in cli("rm", REPO)[1]
    ((revision,),) = (repo.revisions for repo in scan_cache_dir(hub_cache()).repos)
    assert [file.file_path.read_bytes() for file in revision.files] == [hub.files[SHARD]]


def test_a_blob_goes_with_the_last_revision_that_needs_it(hub, cli, listed, root):
    resolve_model(REPO)
    hub.commit, hub.files["generation_config.json"] = LATER, b"{}"
    fetch(REPO, update=True)
    assert listed().keys() == {REPO, f"{REPO}@{COMMIT}"}
    assert cli("rm", f"{REPO}@{COMMIT}")[0] == 0
    hub.requests.clear()
    assert (bool(answer(REPO)), hub.requests, listed().keys()) == (True, [], {REPO})
    cli("rm", REPO)
    assert not root.exists()


def test_data_in_the_store_that_repositories_share_goes_with_its_last_link(cli, root):
    """The client keeps a file that came through Xet there, and makes the blob a link to it."""
    folder, store = resolve_model(REPO), hub_cache() / "blobs/ab"
    store.mkdir(parents=True)
    for name, payload in {SHARD: "ab01", "tokenizer.json": "ab02"}.items():
        blob = (folder / name).resolve()
        times = (blob.stat().st_atime, blob.stat().st_mtime)
        blob.symlink_to(blob.rename(store / payload))
        os.utime(blob, times, follow_symlinks=False)
        (store / f"{payload}.refs").touch()
    (other := hub_cache() / "models--o--other/blobs").mkdir(parents=True)
    (other / "0123").symlink_to(store / "ab02")
    assert "shared with another repository" in cli("rm", REPO)[1]
    assert (sorted(path.name for path in store.iterdir()), root.exists()) == (
        ["ab02", "ab02.refs"],
        False,
    )


def test_a_disk_without_links_is_cleared_too(cli, root, monkeypatch):
    monkeypatch.setattr("huggingface_hub.file_download.are_symlinks_supported", lambda *_: False)
    assert not (resolve_model(REPO) / SHARD).is_symlink()
    assert (cli("rm", REPO)[0], root.exists()) == (0, False)


def test_a_label_removes_only_its_files(cli, listed, tmp_path):
    for label in ("Q4_0", "Q8_0"):
        answer(f"{GGUF}:{label}")
    for name, cause in {GGUF: "Choose one of Q8_0, Q4_0", f"{GGUF}:Q6_K": "Q8_0, Q4_0"}.items():
        status, _, err = cli("rm", name)
        assert (status, cause in err) == (1, True)
    assert cli("rm", f"hf.co/{GGUF}:q8_0")[1].count("download  ") == 2
    assert listed().keys() == {f"{GGUF}:Q4_0"}
    assert cli("rm", GGUF)[0] == 0
    assert files_in(hub_cache(), tmp_path / "packed") == set()


def test_own_files_and_ollamas_lose_only_what_was_made_from_them(
    cli, gguf_files, ollama_store, tiny_model, tmp_path, monkeypatch
):
    own = shutil.copytree(gguf_files, tmp_path / "own")
    shutil.copytree(tiny_model, own / "folder")
    monkeypatch.chdir(own)
    ollama_store.add(model=own / "tiny-Q4_0.gguf")
    (tmp_path / "packed").mkdir()
    lookalike = shutil.copy(
        tiny_model / "model.safetensors", tmp_path / "packed/a-0123456789ab-q8.safetensors"
    )
    names = ("tiny-Q4_0.gguf", ".:Q8_0", "folder", "ollama:Tiny")
    assert all(map(answer, names))
    before = contents(own), contents(ollama_store.folder)
    out = cli("rm", *names)[1]
    assert (out.count("your own"), out.count("`ollama rm`"), out.count("packed weights")) == (
        3,
        1,
        4,
    )
    assert (contents(own), contents(ollama_store.folder)) == before
    assert files_in(tmp_path / "packed") == {lookalike}
    assert cli("rm", "ollama:tiny")[1].startswith("There is nothing to remove")


def test_two_names_of_one_blob_are_packed_once_and_the_last_takes_the_weights(
    cli, listed, gguf_files, ollama_store, tmp_path
):
    for tag, layers in {"a": {}, "b": {"system": "Be brief."}}.items():
        path = f"registry.ollama.ai/library/tiny/{tag}"
        ollama_store.add(path, model=gguf_files / "tiny-Q4_0.gguf", **layers)
        assert answer(f"ollama:tiny:{tag}")
    [packed] = tmp_path.glob("packed/*.safetensors")
    assert [entry["packed_bytes"] > packed.stat().st_size for entry in listed().values()] == [
        True,
        True,
    ]
    assert cli("rm", "--dry-run", "ollama:tiny:a", "ollama:tiny:b")[1].count("packed weights") == 1
    assert "shared with ollama:tiny:b" in cli("rm", "ollama:tiny:a")[1]
    assert packed.exists()
    assert "packed weights" in cli("rm", "ollama:tiny:b")[1]
    assert files_in(tmp_path / "packed") == set()


def test_what_outlived_its_model_can_be_removed_by_its_listed_name(
    cli, listed, gguf_files, ollama_store, tiny_model, tmp_path
):
    manifest = ollama_store.add(model=gguf_files / "tiny-Q4_0.gguf")
    folder = shutil.copytree(tiny_model, tmp_path / "folder")
    assert all(map(answer, ("ollama:tiny", folder, REPO, GGUF)))
    packed = next(tmp_path.glob("packed/folder-*.safetensors"))
    shutil.copy(packed, packed.with_name("killed-0123456789ab-q8.partial"))
    manifest.unlink()
    for gone in (folder, hub_cache()):
        shutil.rmtree(gone)
    assert [entry["runs"] for entry in listed().values()] == [None] * 5
    assert cli("rm", *listed())[0] == 0
    assert files_in(tmp_path / "packed") == set()


def test_nothing_goes_if_one_name_is_unknown(cli, tmp_path):
    resolve_model(REPO)
    before = contents(tmp_path)
    status, _, err = cli("rm", REPO, "owner/typo")
    assert (status, "skipstone list" in err, contents(tmp_path)) == (1, True, before)


def test_a_loaded_model_keeps_answering(cli):
    with LLM(GGUF, threads=1, progress=False) as llm:
        before = llm.generate("Hello", max_tokens=8, temperature=0).choices
        assert "packed weights" in cli("rm", GGUF)[1]
        assert llm.generate("Hello", max_tokens=8, temperature=0).choices == before


def test_a_download_or_a_packing_in_progress_is_not_disturbed(hub, cli, tmp_path):
    attempts = []

    def try_to_remove(stage, done, total):
        if len(hub.downloads) == 3 and not attempts:
            attempts.append(cli("rm", REPO))

    resolve_model(REPO, try_to_remove)
    assert (bool(answer(REPO)), len(hub.downloads)) == (True, len(hub.needed))
    with FileLock(next(tmp_path.glob("packed/*.safetensors")).with_suffix(".lock")):
        attempts.append(cli("rm", REPO))
    assert [(status, "nothing was removed" in err) for status, _, err in attempts] == [
        (1, True)
    ] * 2


@pytest.mark.parametrize("then", ["rm", "pull"])
def test_what_a_killed_download_left_is_listed_and_cleared(cli, listed, then):
    script = (
        "import os, sys; from skipstone.checkpoint.hub import fetch;"
        "fetch(sys.argv[1], lambda stage, done, total: done == total and os._exit(9))"
    )
    assert subprocess.run([sys.executable, "-c", script, f"{GGUF}:Q8_0"]).returncode == 9
    assert len(list(hub_cache().rglob("*.incomplete"))) == 1
    ((name, entry),) = listed().items()
    assert (name, entry["problem"]) == (f"{GGUF}:Q8_0@{COMMIT}", "Its download is unfinished.")
    assert cli(then, f"{GGUF}:Q8_0")[0] == 0
    assert not list(hub_cache().rglob("*.incomplete"))
    assert bool(files_in(hub_cache())) == (then == "pull")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"skipstone_downloads_version": 2}, "newer Skipstone"),
        ({"files": {"blobs/../../../source/config.json": 0}}, "no valid files"),
        ({"begun": {f"snapshots/{COMMIT}/a": "blobs/*"}}, "no valid begun"),
        ({"names": {"main:": f"snapshots/{COMMIT}/../../.."}}, "no valid names"),
    ],
)
def test_a_record_that_cannot_be_trusted_deletes_nothing(
    cli, listed, root, tmp_path, change, cause
):
    answer(REPO)
    (root / RECORD).write_text(json.dumps(json.loads((root / RECORD).read_text()) | change))
    before = files_in(tmp_path)
    status, _, err = cli("rm", REPO)
    assert (status, cause in err, files_in(tmp_path)) == (1, True, before)
    assert (listed()[REPO]["runs"], bool(answer(REPO))) == ("native", True)
