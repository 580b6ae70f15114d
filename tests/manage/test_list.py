"""`skipstone list` shows what is in each store, with its sizes and whether it runs."""

import json
import shutil

from huggingface_hub import snapshot_download

from skipstone.checkpoint.hub import fetch, hub_cache
from tests.checkpoint.mock_hub import REPO
from tests.checkpoint.stores import answer, contents, write_gguf

GGUF = f"{REPO}-GGUF"


def test_an_empty_machine_says_what_to_do(cli, listed):
    assert ("skipstone pull" in cli("list")[1], listed()) == (True, {})


def test_each_kind_of_model_is_listed_under_a_name_that_loads(
    hub, listed, gguf_files, ollama_store, tiny_model, tmp_path
):
    file = gguf_files / "tiny-Q4_0.gguf"
    ollama_store.add(model=file)
    fetch(GGUF)
    for name in (REPO, f"{GGUF}:Q8_0", file, tiny_model):
        answer(name)
    before = contents(tmp_path)
    entries = listed()
    assert contents(tmp_path) == before
    facts = {
        n: (e["source"], e["format"], e["quantization"], e["runs"]) for n, e in entries.items()
    }
    assert facts == {
        REPO: ("hub", "safetensors", None, "native"),
        f"{GGUF}:Q4_K_M": ("hub", "gguf", "Q5_0", "native"),  # The header is believed.
        f"{GGUF}:Q8_0": ("hub", "gguf", "Q8_0", "native"),
        "ollama:tiny:latest": ("ollama", "gguf", "Q4_0", "native"),
        str(file): ("local", "gguf", "Q4_0", "native"),
        str(tiny_model): ("local", "safetensors", None, "native"),
    }
    assert entries[REPO]["file_bytes"] == sum(len(hub.files[name]) for name in hub.needed)
    assert entries[str(file)]["file_bytes"] == file.stat().st_size
    shards = sum(shard.stat().st_size for shard in (gguf_files / "Q8_0").iterdir())
    assert entries[f"{GGUF}:Q8_0"]["file_bytes"] == shards
    packed = [*tmp_path.glob("packed/*.safetensors"), *tmp_path.glob("packed/derived/*/*")]
    assert sum(e["packed_bytes"] for e in entries.values()) == sum(p.stat().st_size for p in packed)
    assert entries[str(file)]["removable_bytes"] == entries[str(file)]["packed_bytes"] > 0
    hub.requests.clear()
    assert all(map(answer, entries))
    assert (listed().keys(), hub.requests) == (entries.keys(), [])


def test_what_does_not_run_says_why_in_one_line_of_text(hub, cli, ollama_store, tmp_path):
    for repo, config in {
        "o/bert": {"model_type": "bert", "architectures": ["BertForTokenClassification"]},
        "o/gpt2": {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]},
        "o/odd": {"model_type": "x\x1b[2J"},
    }.items():
        hub.other_repos[repo] = hub.files | {"config.json": json.dumps(config).encode()}
        snapshot_download(repo, cache_dir=hub_cache())
    ollama_store.add("registry.ollama.ai/library/cloud/latest")
    ollama_store.add("registry.ollama.ai/library/cut/latest").write_text("{")
    (gone,) = write_gguf(tmp_path / "a\x1b[2J\nb/gone.gguf")
    answer(gone)
    shutil.rmtree(gone.parent)
    status, out, _ = cli("list")
    rows = {line.split()[0]: line for line in out.splitlines()}
    assert (status, len(rows), all(map(str.isprintable, out.splitlines()))) == (0, 7, True)
    assert rows["o/bert"].endswith("it is a token classifier ('BertForTokenClassification')")
    assert rows["o/gpt2"].endswith("on PyTorch")
    assert "is not supported" in rows["o/odd"]
    assert "Ollama's cloud" in rows["ollama:cloud:latest"]
    assert "not valid JSON" in rows["ollama:cut:latest"]
    assert out.endswith("no: its files are gone\n")
