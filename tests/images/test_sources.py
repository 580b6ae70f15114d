"""Where images may come from. Every host here is a server of the test's own, on loopback."""

import asyncio
import base64
import math
import os
import socket
import threading
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, quote_from_bytes

import pytest

from skipstone.errors import ConfigError
from skipstone.images import download, limits
from skipstone.images.limits import ImageError
from skipstone.images.sources import read_source
from skipstone.load_options import LoadOptions
from tests.images.files import data_url, in_base64, png, saved
from tests.tiny_vision import picture

DATA = png()
DATA += bytes((1 - len(DATA)) % 3)  # So that its base64 has padding.
ENCODED = in_base64(DATA)


def read(value, **options):
    return read_source(value, LoadOptions(**options), math.inf)


SPELLINGS = {
    "a URL": data_url(DATA),
    "the wrong type": data_url(DATA, "application/octet-stream"),
    "no type": f"data:;base64,{ENCODED}",
    "parameters": f" DATA:image/png;charset=utf-8;name=a.png;BASE64, {ENCODED}\n",
    "no word of base64": f"data:image/png,{ENCODED}",
    "two prefixes": f"data:image/jpeg;base64,{data_url(DATA)}",
    "bare": ENCODED,
    "lines": base64.encodebytes(DATA).decode().replace("\n", "\r\n"),
    "no padding": ENCODED.rstrip("="),
    "URL-safe": base64.urlsafe_b64encode(DATA).decode(),
    "escaped": f"data:image/png;base64,{quote(ENCODED, safe='')}",
    "PHP's JSON twice": ENCODED.replace("/", "\\/"),
    "Python's bytes": f"data:image/png;base64,{base64.encodebytes(DATA)}",
    "not base64": f"data:image/png,{quote_from_bytes(DATA)}",
    "bytes": bytearray(DATA),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_base64_as_clients_write_it(name):
    assert read(SPELLINGS[name]) == DATA


def test_a_jpegs_bare_base64_is_not_a_path():
    data = saved(picture(8, 8), "JPEG")
    assert in_base64(data).startswith("/")
    assert read(in_base64(data)) == data


@pytest.mark.parametrize(
    ("value", "says"),
    [
        (f"data:image/png;base64,{ENCODED[:101]}", "not valid base64"),
        (f"data:image/png;base64,{ENCODED[:100]}...", "not valid base64"),
        (f"data:image/png;base64,{ENCODED[:100]}\u00e9", "not valid base64"),
        (f"data:image/png;base64{ENCODED}", "no comma"),
        (f"blob:{ENCODED[:99]}", "`blob:` URL"),
        (f"https://example.invalid/{'a' * 9000}", "over 8,192 characters"),
        ("https://", "not a valid URL"),
        ("https://example.invalid/a.png", "'example.invalid'.*--allowed-media-domains"),
        ("file:///a.png", "--allowed-local-media-path"),
        ("photos/a.png", "--allowed-local-media-path"),
        (None, "has no image"),
        (7, "has no image"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_source_is_refused_briefly_and_with_no_connection(value, says, monkeypatch):
    for name in ("socket", "getaddrinfo"):
        monkeypatch.setattr(socket, name, None)
    with pytest.raises(ImageError, match=says) as error:
        read(value)
    assert len(str(error.value)) < 250


def test_a_callers_path_may_start_with_a_tilde(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "~scan.png").write_bytes(DATA)
    assert read(Path("~scan.png")) == read(Path("~/~scan.png")) == DATA


def test_a_callers_path_with_a_nul_is_refused():
    with pytest.raises(ImageError, match="NUL"):
        read(Path("scan\0.png"))


def test_a_file_is_read_only_inside_the_allowed_folder(tmp_path):
    folder = tmp_path / "photos"
    (folder / "a b").mkdir(parents=True)
    (tmp_path / "photos2").mkdir()
    for file in (folder / "a b/c.png", tmp_path / "secret.png", tmp_path / "photos2/d.png"):
        file.write_bytes(DATA)
    (folder / "in.png").symlink_to("a b/c.png")
    (folder / "out.png").symlink_to(tmp_path / "secret.png")
    (folder / "up").symlink_to(tmp_path)
    (folder / "loop.png").symlink_to("loop.png")
    (tmp_path / "alias").symlink_to(folder)
    os.mkfifo(folder / "pipe.png")
    with (folder / "huge.png").open("wb") as file:
        file.truncate(limits.MAX_FILE_BYTES + 1)

    def allowed(name):
        return read(name, allowed_local_media_path=tmp_path / "alias")

    inside = folder / "a b/c.png"
    for name in (
        inside.as_uri(),
        f"file://localhost{inside}",
        str(inside),
        "a b/c.png",
        " in.png ",
    ):
        assert allowed(name) == DATA
    outside = ("../secret.png", "out.png", "up/secret.png", "../photos2/d.png", "../missing.png")
    for name in (*outside, f"{folder.as_uri()}/%2e%2e/secret.png", f"{folder.as_uri()}/a%00.png"):
        with pytest.raises(ImageError, match="outside the folder of --allowed-local-media-path"):
            allowed(name)
    problems = {"pipe.png": "not a file", folder.as_uri(): "not a file", "huge.png": "over 64 MiB"}
    for name, says in (problems | {"no.png": "No such file", "loop.png": "cannot be read"}).items():
        with pytest.raises(ImageError, match=says):
            allowed(name)
    assert read(tmp_path / "secret.png") == DATA  # Only a Python caller can give a `Path`.


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        route, _, rest = self.path[1:].partition("?")
        with suppress(OSError):
            if route == "slow":  # Each piece is in time, and the whole is not.
                self.wfile.write(b"HTTP/1.1 200 OK\r\n")
                while not self.server.closing.wait(0.01):
                    self.wfile.write(b"a")
                return
            self.send_response({"to": 302, "loop": 307, "missing": 404}.get(route, 200))
            self.send_header("Location", rest if route == "to" else "/loop")
            if route == "declared":
                self.send_header("Content-Length", str(2**40))
            self.end_headers()
            self.wfile.write(DATA)
            while route == "endless":
                self.wfile.write(bytes(2**16))

    def log_message(self, *_):
        pass


@pytest.fixture
def host(monkeypatch):
    """Starts a server, which lists the paths that it was asked for."""
    monkeypatch.setenv("no_proxy", "*")
    with ExitStack() as stack:

        def start():
            server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
            server.paths, server.closing = [], threading.Event()
            server.name = f"127.0.0.1:{server.server_port}"
            threading.Thread(target=server.serve_forever, args=[0.01]).start()
            stack.callback(server.shutdown)
            stack.callback(server.closing.set)
            return server

        yield start


def test_only_a_named_host_is_asked_even_after_a_redirect(host):
    named, other = host(), host()

    def get(url, allowed=named.name):
        return read(url, allowed_media_domains=[allowed])

    assert get(f"http://{named.name}/to?/a.png") == DATA
    assert named.paths == ["/to?/a.png", "/a.png"]
    for url in (
        f"http://{other.name}/a.png",
        f"http://{named.name}@{other.name}/a.png",
        f"http://{named.name}/to?http://{other.name}/a.png",
        f"http://{named.name}/to?//{other.name}/a.png",
    ):
        with pytest.raises(ImageError, match=rf"{other.name}', which is not an allowed.*-media"):
            get(url)
    with pytest.raises(ImageError, match="not a valid URL"):
        get(f"http://{named.name}/to?file:///a.png")
    assert other.paths == []
    assert get(f"http://{named.name}/to?http://{other.name}/a.png", "127.0.0.1") == DATA


def test_a_download_has_limits(host, monkeypatch):
    server = host()
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 2**20)
    cases = {"loop": "more than 5 times", "missing": "status 404", "declared": "over 1 MiB"}
    for route, says in (cases | {"endless": "over 1 MiB", "slow": "too long"}).items():
        monkeypatch.setattr(download, "TIMEOUT_S", 0.3 if route == "slow" else 60)
        with pytest.raises(ImageError, match=says) as error:
            read(f"http://{server.name}/{route}?key=secret", allowed_media_domains=[server.name])
        assert "secret" not in str(error.value)


def test_a_download_works_inside_a_running_event_loop(host):
    async def in_a_notebook(name):
        return read(f"http://{name}/a.png", allowed_media_domains=[name])

    assert asyncio.run(in_a_notebook(host().name)) == DATA


@pytest.mark.parametrize(
    "options",
    [
        {"allowed_media_domains": "example.com"},
        {"allowed_media_domains": ["https://example.com"]},
        {"allowed_media_domains": ["*"]},
        {"allowed_local_media_path": "/no/such/folder"},
        {"limit_mm_per_prompt": 4},
        {"limit_mm_per_prompt": {"images": 4}},
        {"limit_mm_per_prompt": {"image": -1}},
        {"max_image_tokens": 0},
    ],
    ids=str,
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        LoadOptions(**options)
