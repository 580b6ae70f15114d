"""`skipstone pull` says whether a model will run and fit, and then downloads it."""

import json
import re

import pytest

from skipstone import machine
from skipstone.backends.forecast import make_forecast
from skipstone.checkpoint.hub import fetch, hub_cache
from skipstone.checkpoint.hub.stand_in import AssumedCheckpoint
from skipstone.checkpoint.reader import Checkpoint
from skipstone.load_options import LoadOptions
from skipstone.loaded import load_model
from skipstone.progress import size_text
from tests.checkpoint.mock_hub import REPO
from tests.models.catalog import FAMILIES
from tests.speculate.heads import write_head
from tests.tiny import write_tiny_model

GGUF = f"{REPO}-GGUF"


def test_it_gives_the_verdict_the_sizes_and_progress(hub, cli):
    size = size_text(sum(len(hub.files[name]) for name in hub.needed))
    status, out, err = cli("pull", REPO)
    assert status == 0
    assert re.search(rf"Download +{size}, to a disk with .* free", out)
    assert re.search(r"Runs +yes, on the native back end\n.*\nMemory +fits: at least", out)
    assert f"Downloading: 100% ({size} of {size})" in err
    assert sorted(hub.downloads) == sorted(hub.needed)
    hub.downloads.clear()
    assert f"nothing: all {size} are here" in cli("pull", REPO)[1]
    assert hub.downloads == []


def forecast_of(checkpoint, packed_bytes=None):
    return make_forecast(checkpoint, LoadOptions(), packed_bytes)


def forecast_and_fetch(name):
    forecasts = []
    fetch(name, vet=lambda it: forecasts.append(forecast_of(it.checkpoint, it.packed_bytes)))
    return forecasts[0]


def test_the_forecast_is_what_the_loaded_model_takes():
    forecast, model = forecast_and_fetch(REPO), load_model(REPO, threads=1)
    model.close()
    info = model.info
    assert forecast.packed_bytes == info.weight_bytes
    assert forecast.full_bytes - forecast.min_bytes == info.kv_bytes_per_token * info.max_model_len


def test_a_gguf_model_is_forecast_at_the_size_of_all_its_shards(gguf_files):
    size = sum(shard.stat().st_size for shard in (gguf_files / "Q8_0").iterdir())
    assert forecast_and_fetch(f"{GGUF}:Q8_0").packed_bytes == pytest.approx(size, rel=0.1)


@pytest.mark.slow
def test_headers_give_the_same_forecast_as_the_files_for_every_family_and_scheme(
    hub, family_model, tmp_path
):
    from tests.checkpoint.test_schemes import SCHEMES

    folders = [family_model(name) for name in FAMILIES]
    for name, (quantize, *_) in SCHEMES.items():
        folders.append(write_tiny_model(tmp_path / name, hidden_size=192, intermediate_size=192))
        quantize(folders[-1])
    for number, folder in enumerate(folders):
        hub.hold(folder)
        hub.other_repos[f"o/m{number}"], local = hub.files, Checkpoint(folder)
        assert forecast_and_fetch(f"o/m{number}") == forecast_of(local), folder
        assumed = forecast_of(AssumedCheckpoint("a pickle", local.config, 1, folder))
        assert assumed.choice.backend == "native"


def test_a_dry_run_writes_nothing(hub, cli):
    status, out, _ = cli("pull", "--dry-run", REPO, GGUF)
    assert (status, out.count("yes, on the native"), f"{GGUF}:Q4_K_M" in out) == (0, 2, True)
    assert (hub.downloads, hub_cache().exists()) == ([], False)


def test_what_cannot_fit_is_refused_unless_forced(hub, cli, monkeypatch):
    monkeypatch.setattr(machine, "total_memory_bytes", lambda: 10**8)
    status, _, err = cli("pull", REPO)
    assert (status, hub.downloads) == (1, [])
    assert re.search("needs at least .* has 100 MB.*--force", err)
    status, out, _ = cli("pull", REPO, "--force")
    assert (status, "no. owner/tiny needs" in out, len(hub.downloads)) == (0, True, len(hub.needed))


@pytest.mark.parametrize(
    ("available", "verdict"), [(1, "only once more is free"), (200_700_000, "a shorter context")]
)
def test_memory_that_is_in_use_now_is_only_noted(cli, monkeypatch, available, verdict):
    monkeypatch.setattr(machine, "available_memory_bytes", lambda: available)
    status, out, _ = cli("pull", REPO)
    assert (status, verdict in out) == (0, True)


def test_it_names_the_back_end_or_why_there_is_none(hub, cli):
    config = json.loads(hub.files["config.json"]) | {"model_type": "olmo2"}
    hub.files["config.json"] = json.dumps(config).encode()
    status, _, err = cli("pull", REPO, "--backend", "native")
    assert (status, "'olmo2' is not supported" in err, hub.downloads) == (1, True, [])
    assert "yes, on the PyTorch back end" in cli("pull", REPO, "--dry-run")[1]


def test_a_draft_head_is_pulled_as_one(hub, cli, tmp_path):
    head = write_head(tmp_path / "head")
    hub.other_repos["o/head"] = {file.name: file.read_bytes() for file in head.iterdir()}
    assert "as a drafter: --speculate o/head" in cli("pull", "o/head")[1]


def test_a_model_that_is_here_is_only_judged(hub, cli, gguf_files, ollama_store):
    ollama_store.add(model=gguf_files / "tiny-Q4_0.gguf")
    status, out, _ = cli("pull", "ollama:tiny", gguf_files / "tiny-Q4_0.gguf")
    assert (status, out.count("yes, on the native"), hub.requests) == (0, 2, [])
