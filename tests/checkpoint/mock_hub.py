"""A small Hub on the loopback, for the real client to talk to."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http

from tests.tiny import write_tiny_model

REPO, COMMIT = "owner/tiny", "ab" * 20


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), HubHandler)
        self.files, self.commit = {}, COMMIT  # Of REPO, on its branches main and v1.
        self.other_repos = {}  # Their files, by their names.
        self.requests = []
        self.downloads = []  # The files that were asked for whole.
        self.ranged_bytes = 0  # What was sent in answer to requests for parts of files.
        self.ignores_ranges = False
        # Given "info", "tree", "range", "head" or "get", it may refuse: (status, headers).
        self.refuse = lambda step: None

    def hold(self, folder):
        files = (file for file in folder.rglob("*") if file.is_file())
        self.files = {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        path = urlsplit(self.path).path
        hub.requests.append(path)
        parts = [unquote(part) for part in path.removeprefix("/api/models").strip("/").split("/")]
        repo, (kind, revision, *name) = "/".join(parts[:2]), parts[2:] or ["revision", "main"]
        name, span = "/".join(name), re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        step = {"revision": "info", "tree": "tree"}.get(kind)
        if refusal := hub.refuse(step or ("range" if span else self.command.lower())):
            return self.reply(refusal[0], headers=refusal[1])
        files = {REPO: hub.files, **hub.other_repos}.get(repo)
        if files is None:
            return self.reply(404, headers={"X-Error-Code": "RepoNotFound"})
        if revision not in ("main", "v1", hub.commit):
            return self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        if kind == "revision":
            return self.reply(200, json.dumps({"id": repo, "sha": hub.commit}).encode())
        if kind == "tree":
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": etag(data)}
                for name, data in files.items()
                if "/" not in name or "recursive=true" in self.path.lower()
            ]
            return self.reply(200, json.dumps(tree).encode())
        if name not in files:
            return self.reply(404, headers={"X-Error-Code": "EntryNotFound"})
        if span and not hub.ignores_ranges:
            part = files[name][int(span[1]) : int(span[2]) + 1]
            hub.ranged_bytes += len(part)
            return self.reply(206, part)
        if self.command == "GET" and not span:
            hub.downloads.append(name)
        return self.reply(200, files[name])

    do_HEAD = do_GET  # noqa: N815

    def reply(self, status, body=b"", headers=()):
        self.send_response(status)
        own = {"Content-Length": len(body), "ETag": f'"{etag(body)}"'}
        for name, value in (own | {"X-Repo-Commit": self.server.commit} | dict(headers)).items():
            self.send_header(name, value)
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
    server = Hub()
    server.hold(write_tiny_model(tmp_path / "source", shards=2))
    server.needed = set(server.files)
    server.files |= {"pytorch_model.bin": b"a", "consolidated.safetensors": b"b", "README.md": b"c"}

    url = f"http://127.0.0.1:{server.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.setattr(_http, "time", _Impatient(_http.time))
    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.setenv("HF_ENDPOINT", url)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


class _Impatient:
    """The `time` module, for a client that is to retry without waiting."""

    def __init__(self, module):
        self._module = module

    def __getattr__(self, name):
        return (lambda seconds: None) if name == "sleep" else getattr(self._module, name)
