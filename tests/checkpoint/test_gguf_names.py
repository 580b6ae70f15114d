"""Every way of naming a GGUF model leads to that file's weights, and fetches no other."""

import shutil

import pytest
from huggingface_hub import constants, hf_hub_download

from skipstone.checkpoint.hub import cached_models, fetch, hub_cache, pinned_name, resolve_model
from skipstone.compat import vllm
from skipstone.errors import ModelError
from tests.checkpoint.mock_hub import COMMIT, REPO
from tests.checkpoint.stores import answer, write_gguf

SHARDS = [f"Q8_0/tiny-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]


@pytest.fixture
def hub(hub, gguf_files):
    hub.hold(gguf_files)
    return hub


def go_offline(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def test_a_file_a_shard_a_blob_and_a_folder_are_one_model(gguf_files, tmp_path):
    (whole,) = write_gguf(tmp_path / "only/model.gguf")
    shutil.copy(gguf_files / "mmproj-F16.gguf", whole.parent)
    blob = shutil.copy(whole, tmp_path / "sha256-0123")
    names = [blob, whole.parent, gguf_files / SHARDS[1], f"{gguf_files}:q8_0", gguf_files / "Q8_0"]
    assert [answer(name) for name in names] == [answer(whole)] * 5
    assert answer(f"{gguf_files}:Q4_0") != answer(whole)
    assert len({resolve_model(name) for name in names[2:]}) == 1


def test_a_folder_of_several_asks_for_a_label(gguf_files):
    with pytest.raises(
        ModelError, match=r"holds 3 GGUF models\. Choose one of Q8_0, Q4_0, Q4_K_M,"
    ):
        resolve_model(gguf_files)


def test_a_folders_own_weights_come_before_a_gguf_made_from_them(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (file,) = write_gguf(folder / "model-Q8_0.gguf")
    assert (fetch(folder), fetch(f"{folder}:Q8_0")) == (folder, file)


@pytest.mark.parametrize(
    ("name", "files"),
    {
        REPO: ["tiny-Q4_K_M.gguf"],
        f"{REPO}:q4_0": ["tiny-Q4_0.gguf"],
        f"hf.co/{REPO}:Q8_0@v1": SHARDS,
        f"https://huggingface.co/{REPO}/blob/{COMMIT}/{SHARDS[1]}": SHARDS,
    }.items(),
)
def test_only_the_named_file_is_downloaded_and_then_needs_no_network(hub, gguf_files, name, files):
    assert answer(name) == answer(gguf_files / files[0])
    assert hub.downloads == files
    hub.requests.clear()
    assert resolve_model(pinned_name(name)) == resolve_model(name)
    assert pinned_name(name) == f"{REPO}:{files[0]}@{COMMIT}"
    assert hub.requests == []


def test_a_file_with_a_plus_in_its_name_can_be_pinned(hub):
    hub.files["tiny+-Q4_0.gguf"] = hub.files.pop("tiny-Q4_0.gguf")
    assert fetch(pinned_name(f"{REPO}:Q4_0")).name == "tiny+-Q4_0.gguf"


def test_a_cached_label_is_not_taken_for_the_default(hub, monkeypatch):
    fetch(f"{REPO}:Q4_0")
    go_offline(monkeypatch)
    with pytest.raises(ModelError, match=f"HF_HUB_OFFLINE.*The cache has {REPO}:Q4_0"):
        fetch(REPO)


def test_a_label_is_still_found_when_the_branch_has_moved_on(hub, monkeypatch):
    earlier, hub.commit = fetch(REPO), "cd" * 20
    later = fetch(f"{REPO}:Q4_0")
    go_offline(monkeypatch)
    assert [fetch(f"{REPO}{tag}") for tag in ("", ":Q4_K_M", ":Q4_0")] == [earlier, earlier, later]
    assert cached_models()[f"{REPO}:Q4_K_M"] == earlier


def test_another_programs_download_is_used_and_its_missing_shard_fetched(hub):
    for name in ("tiny-Q4_0.gguf", SHARDS[0]):
        hf_hub_download(REPO, name, cache_dir=hub_cache())
    hub.requests, hub.downloads = [], []
    assert (fetch(f"{REPO}:Q4_0").name, hub.requests) == ("tiny-Q4_0.gguf", [])
    fetch(f"{REPO}:Q8_0")
    assert hub.downloads == SHARDS[1:]


def test_what_cannot_run_is_refused_before_its_download(hub, tmp_path):
    (file,) = write_gguf(tmp_path / "bert.gguf", architecture="bert")
    hub.files |= {"bert-F16.gguf": file.read_bytes(), "page-F32.gguf": b"<!DOCTYPE html>" * 9}
    del hub.files[SHARDS[1]]
    causes = {"F16": "bert", "F32": "web page|HTML", "Q8_0": "lacks .*00002", "Q9": "Q4_0, Q4_K_M"}
    for label, cause in causes.items():
        with pytest.raises(ModelError, match=cause):
            answer(f"{REPO}:{label}")
    assert hub.downloads == []


def test_a_label_on_a_repository_without_gguf_files_says_so(hub, tiny_model):
    hub.hold(tiny_model)
    with pytest.raises(ModelError, match="has no GGUF model, so the label 'Q4_K_M' picks nothing"):
        resolve_model(f"{REPO}:Q4_K_M")


def test_a_drafter_takes_the_same_names(hub, gguf_files, ollama_store, monkeypatch):
    monkeypatch.chdir(gguf_files)
    ollama_store.add(model=gguf_files / "tiny-Q4_0.gguf")
    for drafter in ("tiny-Q4_0.gguf", f"{REPO}:Q4_0", "ollama:tiny"):
        assert answer(SHARDS[0], speculate=drafter) == answer(SHARDS[0], speculate="off")


def test_vllms_revision_applies_to_a_label_and_not_to_a_file(hub, gguf_files):
    file, greedy = gguf_files / "tiny-Q4_0.gguf", vllm.SamplingParams(temperature=0, max_tokens=8)
    for name in (f"{REPO}:Q4_0", str(file)):
        llm = vllm.LLM(name, revision="v1")
        (output,) = llm.generate("Hello", greedy, use_tqdm=False)
        assert list(output.outputs[0].token_ids) == list(answer(file))
    assert (hub_cache() / "models--owner--tiny/refs/v1").read_text() == COMMIT


def test_a_batch_job_runs_on_a_label_and_will_not_resume_on_other_weights(hub, cli, tmp_path):
    (tmp_path / "in.txt").write_text("Hello\n")
    command = ("batch", f"{REPO}:Q4_0", tmp_path / "in.txt", tmp_path / "out.jsonl")
    assert cli(*command, "--max-tokens", 2, "--threads", 1)[0] == 0
    assert f"{REPO}:Q4_0" in (tmp_path / "out.jsonl").read_text()
    hub.commit, hub.files["tiny-Q4_0.gguf"] = "cd" * 20, hub.files["tiny-Q4_K_M.gguf"]
    fetch(f"{REPO}:Q4_0", update=True)
    status, _, err = cli(*command, "--max-tokens", 2, "--threads", 1)
    assert (status, "model" in err) == (1, True)
