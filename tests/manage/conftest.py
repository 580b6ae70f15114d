import json

import pytest

from tests.checkpoint.mock_hub import REPO


@pytest.fixture(autouse=True)
def _own_stores(hub, gguf_files, ollama_store, tmp_path, monkeypatch):
    """Every store is empty, and the Hub has REPO in safetensors and GGUF in three labels."""
    monkeypatch.setenv("SKIPSTONE_CACHE", str(tmp_path / "packed"))
    own = hub.files
    hub.hold(gguf_files)
    hub.files, hub.other_repos[f"{REPO}-GGUF"] = own, hub.files


@pytest.fixture
def listed(cli):
    """Gives the entries of `skipstone list --json`, by name."""
    return lambda: {entry["name"]: entry for entry in json.loads(cli("list", "--json")[1])}
