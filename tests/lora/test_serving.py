"""`model` picks an adapter on every protocol, and loading one is the operator's to allow."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.numpy import load_file

from skipstone import LLM
from skipstone.export.folder import ExportFolder
from skipstone.frontend.export import Exporter
from skipstone.loaded import load_model
from skipstone.server.pool.adapter_folders import AdapterFolders
from skipstone.server.settings import ServerSettings
from tests.cli.test_serve import launched
from tests.lora.adapters import write_adapter
from tests.server.harness import CHAT, COMPLETIONS, error_of, user
from tests.server.test_stored_models import catalog

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
SMALL = {"threads": 1, "kv_cache_tokens": 1024}
GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}


@pytest.fixture
def root(tmp_path):
    for seed, name in enumerate(("allowed/one", "allowed/two", "outside", "allowed-not/one")):
        write_adapter(tmp_path / name, seed)
    return tmp_path / "allowed"


@pytest.fixture
def server(serve, tiny_model, root, tmp_path):
    exporter = Exporter(ExportFolder(tmp_path / "states", 10**8))
    settings = ServerSettings(adapter_folders=AdapterFolders([root], max_rank=8), exporter=exporter)
    return serve(load_model(tiny_model, **SMALL), settings, aliases=["base"])


def load(server, name, path, **fields):
    return server.http.post(LOAD, json={"lora_name": name, "lora_path": str(path), **fields})


def complete(http, model, **fields):
    reply = http.post(COMPLETIONS, json={"model": model, "prompt": "Hello", **GREEDY, **fields})
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"][0]["text"]


def expected(base, *adapters, chat=False):
    with LLM(base, progress=False, **SMALL) as llm:
        ask, prompt = (llm.chat, user("Hello")) if chat else (llm.generate, "Hello")
        texts = [ask(prompt, adapter=adapter, **GREEDY).text for adapter in adapters]
    assert len(set(texts)) == len(texts)
    return texts


def test_every_protocol_picks_the_adapter_by_model(server, tiny_model, root):
    assert load(server, "one", "one").text == "Success: LoRA adapter 'one' added successfully."
    chat = {"messages": user("Hello"), "temperature": 0, "max_tokens": 8}
    options = {"options": {"temperature": 0, "num_predict": 8}, "stream": False}
    routes = {
        CHAT: (chat, lambda r: r["choices"][0]["message"]["content"]),
        "/v1/messages": (chat, lambda r: r["content"][0]["text"]),
        "/v1/responses": (
            {"input": "Hello", "temperature": 0, "max_output_tokens": 8},
            lambda r: r["output"][0]["content"][0]["text"],
        ),
        "/api/chat": ({"messages": user("Hello"), **options}, lambda r: r["message"]["content"]),
    }
    plain, adapted = (text.strip() for text in expected(tiny_model, None, root / "one", chat=True))
    for route, (body, text_of) in routes.items():
        reply = server.http.post(route, json={"model": "one", **body}).json()
        assert (reply["model"], text_of(reply).strip()) == ("one", adapted), route
        assert text_of(server.http.post(route, json=body).json()).strip() == plain, route
    assert complete(server.http, "one:latest") == complete(server.http, "one")

    *models, adapter = server.openai.models.list().data
    assert [(each.root, each.parent) for each in models] == [(str(tiny_model), None)] * 2
    assert (adapter.id, adapter.root, adapter.parent) == ("one", "one", str(tiny_model))
    assert server.openai.models.retrieve("one") == adapter
    assert len(server.http.get("/api/tags").json()["models"]) == 3
    assert server.http.post("/api/show", json={"model": "one"}).status_code == 200
    assert 'model_name="one"' in server.http.get("/metrics").text
    server.http.post(UNLOAD, json={"lora_name": "one"})
    assert 'model_name="one"' not in server.http.get("/metrics").text


def test_exported_states_are_the_adapters(server, tiny_model, root):
    load(server, "one", "one")
    wanted = {"export_hidden_states": True, "include_output_tokens": True}
    body = {"model": "one", "prompt": "Hello", "kv_transfer_params": wanted, **GREEDY}
    reply = server.http.post(COMPLETIONS, json=body).json()
    saved = load_file(reply["kv_transfer_params"]["hidden_states_path"])
    with LLM(tiny_model, progress=False, **SMALL) as llm:
        tokens, states = saved["token_ids"].tolist(), saved["hidden_states"]
        own, plain = (llm.hidden_states(tokens, adapter=each) for each in (root / "one", None))
    assert (states == own.astype(states.dtype)).all()
    assert (states != plain.astype(states.dtype)).any()


def test_a_running_request_keeps_the_adapter_that_it_started_with(server, tiny_model, root):
    one, two = expected(tiny_model, root / "one", root / "two")
    load(server, "live", "one")
    held, release = threading.Event(), threading.Event()
    of_rows = server.model.adapters.of_rows

    def gated(runs):
        held.set()
        assert release.wait(60)
        return of_rows(runs)

    server.model.adapters.of_rows = gated
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(complete, server.http, "live")
        assert held.wait(60)
        assert "load_inplace" in error_of(load(server, "live", "two"), 400)["message"]
        assert load(server, "live", "two", load_inplace=True).status_code == 200
        shutil.rmtree(root / "one")
        release.set()
        assert running.result() == one
    assert complete(server.http, "live") == two

    (root / "two" / "adapter_model.safetensors").write_bytes(b"cut")
    assert "damaged" in error_of(load(server, "live", "two", load_inplace=True), 400)["message"]
    assert complete(server.http, "live") == two
    gone = server.http.post(UNLOAD, json={"lora_name": "live"})
    assert gone.text == "Success: LoRA adapter 'live' removed successfully."
    server.refusal(UNLOAD, {"lora_name": "live"}, 404)
    server.refusal(COMPLETIONS, {"model": "live", "prompt": "a"}, 404)


def test_no_path_leads_outside_and_no_reply_tells_what_is_there(server, root, monkeypatch):
    outside = root.parent / "outside"
    (root / "link").symlink_to(outside)
    (root / "inner").symlink_to(root / "one")
    (outside / "back").symlink_to(root / "one")
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        linked = shutil.copytree(root / "one", root / f"with-{name}") / name
        linked.unlink()
        linked.symlink_to(outside / name)
    monkeypatch.chdir(root.parent)
    paths = [outside, outside / "absent", outside / "back", root.parent / "allowed-not" / "one"]
    paths += ["../outside", root / ".." / "outside", "outside/../allowed/one", "outside", "link"]
    paths += ["with-adapter_config.json", "with-adapter_model.safetensors", "absent", "owner/name"]
    paths += ["", "~", "a\0b", "x" * 300, "x/" * 3000, f"{root}+{outside}"]
    messages = set()
    for path in map(str, paths):
        messages.add(
            error_of(load(server, "x", path), 404)["message"].replace(repr(path[:200]), "")
        )
    assert len(messages) == 1
    for index, path in enumerate(["one/", root / "two", "allowed/one", "inner"]):
        assert load(server, str(index), path).status_code == 200


def test_names_and_ranks_are_checked(server, root):
    for name in ("", "base", "base:latest", "base@main", "*", "a\nb", "x" * 300):
        assert error_of(load(server, name, "one"), 400)["param"] == "lora_name"
    write_adapter(root / "wide", rank=9)
    assert "--max-lora-rank" in error_of(load(server, "wide", "wide"), 400)["message"]
    server.refusal(UNLOAD, {"lora_name": "base"}, 404)


@pytest.mark.parametrize("form", ["{adapter}", "{base}+{adapter}"])
def test_an_adapter_as_a_model_is_described_before_it_is_loaded(tiny_model, tmp_path, form):
    name = form.format(base=tiny_model, adapter=write_adapter(tmp_path / "own", base=tiny_model))
    (tmp_path / "own" / "chat_template.jinja").write_text(template := "{{ messages[0].content }}!")
    models = catalog(name)
    assert models.describe(name).family == "llama"
    assert models.preview(models.find(name)).chat.template.source == template


def test_describing_an_adapter_does_not_download_its_base(tmp_path, monkeypatch):
    monkeypatch.setattr("skipstone.server.pool.catalog.resolve_model", pytest.fail)
    models = catalog(name := str(write_adapter(tmp_path / "own", base="owner/absent")))
    assert models.describe(name) is None
    assert models.preview(models.find(name)) is None


def test_loading_is_off_by_default(serve_fake, root):
    server = serve_fake()
    for route in (LOAD, UNLOAD):
        body = {"lora_name": "one", "lora_path": str(root / "one")}
        assert "--allowed-lora-dirs" in server.refusal(route, body, 403)["message"]


@pytest.mark.slow
def test_vllms_command_line(tiny_model, root, monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "True")
    second = json.dumps({"name": "two", "path": str(root / "two"), "base_model_name": "any"})
    flags = ["--enable-lora", "--max-loras", "1", "--max-cpu-loras", "1", "--max-lora-rank", "8"]
    flags += ["--threads", "1", "--lora-modules", f"one={root / 'one'}", second]
    with launched("-m", "skipstone", "serve", tiny_model, *flags) as (_, banner, client):
        assert "Adapters: one, two." in banner
        texts = [complete(client, name) for name in (None, "one", "two")]
        assert texts == expected(tiny_model, None, root / "one", root / "two")
        # The variable alone allows only the folders that the operator has named.
        for path, status in ((root / "two", 200), (root.parent / "outside", 404)):
            body = {"lora_name": "one", "lora_path": str(path), "load_inplace": True}
            assert client.post(LOAD, json=body).status_code == status
        assert complete(client, "one") == texts[2]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--enable-lora", "need the MODEL"),
        ("{model} --lora-modules one", "is not NAME=PATH"),
        ("{model} --lora-modules a={one} a={one}", "twice"),
        ("{model} --lora-modules a=./absent", "There is no folder"),
        ("{model} --lora-modules a={model}", "has no adapter_config.json"),
        ("{model} --lora-modules a={one} --served-model-name a", "is a model's"),
        ("{model} --no-enable-lora --lora-modules a={one}", "Leave one out"),
        ("{model} --allowed-lora-dirs ./absent", "not a folder"),
    ],
)
def test_mistaken_flags(cli, tiny_model, root, flags, message):
    flags = flags.format(model=tiny_model, one=root / "one").split()
    status, _, err = cli("serve", *flags, "--port", "0")
    assert status
    assert message in err
