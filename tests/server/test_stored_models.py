"""Serving GGUF files and Ollama's models: their names, their details, and what stays shut."""

import json

import pytest

from skipstone.checkpoint.hub import fetch
from skipstone.errors import ConfigError
from skipstone.load_options import LoadOptions
from skipstone.loaded import load_model
from skipstone.server.pool.catalog import Catalog
from tests.checkpoint.mock_hub import REPO
from tests.protocols.ollama.client import client_of
from tests.server.harness import COMPLETIONS

OPTIONS = {"threads": 1, "kv_cache_tokens": 256}


def catalog(*allowed, whole_cache=False):
    def loader(folder, **overrides):
        return load_model(folder, **OPTIONS | overrides)

    options = LoadOptions(**OPTIONS)
    return Catalog(allowed=allowed, whole_cache=whole_cache, loader=loader, options=options)


def served_as(server, name):
    reply = server.http.post(COMPLETIONS, json={"prompt": "x", "max_tokens": 1, "model": name})
    return reply.json().get("model", reply.status_code)


def details(client):
    return {m.model: (m.details.format, m.details.quantization_level) for m in client.list().models}


@pytest.fixture
def file(hub, gguf_files, ollama_store):
    hub.hold(gguf_files)
    ollama_store.add(model=gguf_files / "tiny-Q4_0.gguf")
    return gguf_files / "tiny-Q4_0.gguf"


def test_a_resident_model_of_ollamas_answers_to_ollamas_name(serve, file):
    server = serve(load_model("ollama:tiny", **OPTIONS))
    names = ("tiny", "tiny:latest", "ollama:Tiny:latest", "tiny:3b")
    assert [served_as(server, name) for name in names] == ["ollama:tiny"] * 3 + [404]
    with client_of(server) as client:
        assert details(client) == {"ollama:tiny": ("gguf", "Q4_0")}
        shown, (running,) = client.show("tiny").details, client.ps().models
    assert (shown.family, shown.parameter_size, running.details) == ("llama", "128.74K", shown)


def test_allowed_names_are_described_before_they_are_loaded_or_fetched(serve, hub, file):
    server = serve(None, catalog=catalog(str(file), f"{REPO}:Q8_0", "ollama:*"))
    with client_of(server) as client:
        before = details(client)
        assert client.list().models[0].size == file.stat().st_size
        assert "im_start" in client.show("tiny").template
        assert (client.show(f"{REPO}:Q8_0").details.format, hub.requests) == ("gguf", [])
        assert before == {
            f"{file}:latest": ("gguf", "Q4_0"),
            f"{REPO}:Q8_0": ("gguf", "Q8_0"),
            "ollama:tiny:latest": ("gguf", "Q4_0"),
        }
        assert [served_as(server, name) for name in before] == [str(file), *list(before)[1:]]
        assert details(client) == before


def test_a_client_reaches_only_what_the_operator_allowed(serve, hub, file):
    adapter = json.dumps({"peft_type": "LORA", "base_model_name_or_path": str(file)}).encode()
    hub.other_repos["o/lora"] = {"adapter_config.json": adapter, "adapter_model.safetensors": b"a"}
    cached, _ = fetch(f"{REPO}:Q4_0"), fetch("o/lora")
    hub.requests.clear()
    server = serve(None, catalog=catalog(f"{file.parent}:Q4_K_M", whole_cache=True))
    assert served_as(server, f"hf.co/{REPO}:q4_0") == f"{REPO}:Q4_0"
    for name in (
        *(str(file), str(cached), f"{file.parent}:Q4_0", f"{REPO}:Q8_0", f"{REPO}:../x.gguf"),
        *("ollama:tiny", "tiny", "ollama:*", "o/lora", f"{REPO}:Q4_0+o/lora"),
    ):
        assert served_as(server, name) == 404, name
        assert server.http.post("/api/show", json={"model": name}).status_code == 404
    assert hub.requests == []


def test_a_model_that_is_allowed_by_name_and_by_the_wildcard_is_one_model(file):
    both = catalog("ollama:tiny", "ollama:*")
    assert both.names() == ["ollama:tiny"]
    assert {both.find(name).name for name in ("tiny", "ollama:tiny:latest")} == {"ollama:tiny"}


def test_allowing_an_empty_store_is_an_error(ollama_store):
    with pytest.raises(ConfigError, match="Ollama has none"):
        _ = catalog("ollama:*").default
