"""Resolving a model's name, with the real Hub client against a small Hub on the loopback."""

import errno
import hashlib
import json
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants, file_download, snapshot_download

from skipstone.checkpoint.hub import hub_cache, resolve_model
from skipstone.checkpoint.reader import Checkpoint
from skipstone.errors import ModelError
from tests.tiny import write_tiny_model

REPO, COMMIT = "owner/tiny", "ab" * 20
CACHE_VARIABLES = ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME")


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        path = urlsplit(self.path).path
        hub.requests.append(path)
        parts = path.removeprefix("/api/models").strip("/").split("/")
        if "/".join(parts[:2]) != REPO:
            return self.reply(404, error="RepoNotFound")
        kind, revision, *name = parts[2:] or ["revision", "main"]
        if revision not in ("main", "v1", COMMIT):
            return self.reply(404, error="RevisionNotFound")
        if kind == "revision":
            return self.reply(200, json.dumps({"id": REPO, "sha": COMMIT}).encode())
        if kind == "tree":
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": etag(data)}
                for name, data in hub.files.items()
            ]
            return self.reply(200, json.dumps(tree).encode())
        if hub.gated:
            return self.reply(403, error="GatedRepo")
        if name[0] not in hub.files:
            return self.reply(404, error="EntryNotFound")
        if self.command == "GET":
            hub.downloads.append(name[0])
        return self.reply(200, hub.files[name[0]])

    do_HEAD = do_GET  # noqa: N815

    def reply(self, status, body=b"", error=None):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{etag(body)}"')
        self.send_header("X-Repo-Commit", COMMIT)
        if error:
            self.send_header("X-Error-Code", error)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def etag(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A Hub with one sharded model among files that nobody needs, and an empty cache."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), HubHandler)
    source = write_tiny_model(tmp_path / "source", shards=2)
    server.files = {file.name: file.read_bytes() for file in source.iterdir()}
    server.needed = set(server.files)
    server.files |= {"pytorch_model.bin": b"a", "consolidated.safetensors": b"b", "README.md": b"c"}
    server.requests, server.downloads, server.gated = [], [], False

    url = f"http://127.0.0.1:{server.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("HF_ENDPOINT", url)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_only_the_needed_files_are_downloaded_with_progress_in_bytes(hub):
    reports = []
    folder = resolve_model(REPO, lambda stage, done, total: reports.append((done, total)))
    assert Checkpoint(folder).tensors.has("model.norm.weight")
    assert sorted(hub.downloads) == sorted(hub.needed)
    large = hub.needed - {"config.json", "model.safetensors.index.json"}
    total = sum(len(hub.files[name]) for name in large)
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


@pytest.mark.parametrize("files_before", range(1, 5))
def test_an_interrupted_download_is_completed_on_the_next_start(hub, files_before):
    def interrupt(*_):
        if len(hub.downloads) > files_before + 2:  # The config and the index come unreported.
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
    assert hub.downloads == ["config.json"]


def test_a_repository_without_safetensors_downloads_nothing(hub):
    hub.files = {"README.md": b"", "tiny-Q8_0.gguf": b""}
    with pytest.raises(ModelError, match="GGUF"):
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


def test_a_gated_model_says_how_to_get_access(hub):
    hub.gated = True
    with pytest.raises(ModelError, match=r"is gated.*HF_TOKEN"):
        resolve_model(REPO)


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
    with pytest.raises(ModelError, match=r"needs .* GB.*HF_HOME"):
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


@pytest.mark.parametrize("kind", ["chatglm", "llama"])
def test_only_chatglm_may_have_a_tokenizer_model_instead(hub, kind):
    hub.files["tokenizer.model"] = hub.files.pop("tokenizer.json")
    hub.files["config.json"] = json.dumps({"model_type": kind}).encode()
    hub.files["tokenizer_config.json"] = b'{"tokenizer_class": "ChatGLM4Tokenizer"}'
    if kind == "llama":
        with pytest.raises(ModelError, match=r"has no tokenizer\.json"):
            resolve_model(REPO)
        return
    assert (resolve_model(REPO) / "tokenizer.model").is_file()
    hub.requests.clear()
    resolve_model(REPO)
    assert hub.requests == []
