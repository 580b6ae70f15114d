"""Starting and stopping the servers that a benchmark measures, and finding those that run."""

import contextlib
import http.client
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO, NoReturn
from urllib.parse import urlsplit

import psutil

from skipstone.bench.harness.results import BenchError, Subject

PORT_MARK = "{port}"
_LOOPBACK = "127.0.0.1"
_START_TIMEOUT_S = 600
_STOP_TIMEOUT_S = 10


@dataclass(frozen=True)
class Address:
    """Where an OpenAI-compatible server listens. `label` names it in messages."""

    label: str
    host: str
    port: int
    tls: bool = False
    api: str = "/v1"

    @classmethod
    def from_url(cls, label: str, url: str) -> "Address":
        """Takes the server's root, or the base URL that an OpenAI client takes."""
        try:
            parts = urlsplit(url)
            port = parts.port
            plain = url.isascii() and url.isprintable() and " " not in url
            valid = plain and parts.scheme in ("http", "https") and parts.username is None
        except ValueError:
            valid = False
        if not valid or not parts.hostname:
            raise BenchError(f"{url!r} is not a server's URL. Give one like http://127.0.0.1:8080.")
        tls = parts.scheme == "https"
        api = parts.path.rstrip("/") or "/v1"
        return cls(label, parts.hostname, port or (443 if tls else 80), tls, api)

    def fetch(self, path: str, body: bytes | None = None) -> tuple[int, bytes]:
        """GET, or POST if there is a body. Returns the status and the reply."""
        connect = http.client.HTTPSConnection if self.tls else http.client.HTTPConnection
        try:
            with contextlib.closing(connect(self.host, self.port, timeout=3600)) as connection:
                headers = {"Content-Type": "application/json"} if body else {}
                connection.request("POST" if body else "GET", path, body, headers)
                response = connection.getresponse()
                return response.status, response.read()
        except (OSError, http.client.HTTPException) as error:
            raise self.unreachable(error) from error

    def model_id(self) -> str:
        """The first model that the server lists."""
        status, body = self.fetch(f"{self.api}/models")
        try:
            return str(json.loads(body)["data"][0]["id"])
        except (ValueError, LookupError, TypeError) as error:
            raise BenchError(
                f"{self.label} lists no model at {self.api}/models (HTTP status {status}). It "
                "must be an OpenAI-compatible server that asks for no key."
            ) from error

    def unreachable(self, error: Exception) -> BenchError:
        return BenchError(
            f"{self.label} did not answer at {self.host}:{self.port} ({error!r}). Check that it "
            "is running."
        )


@dataclass(frozen=True)
class Server:
    address: Address
    process: psutil.Process
    launched_at: float  # By `time.perf_counter`.


def split_command(command: str) -> list[str]:
    """The words of a command as a shell would split them. No shell ever runs it."""
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise BenchError(f"Cannot split the peer's command ({error}). Check its quotes.") from error
    if not words:
        raise BenchError("The peer's command is empty. Give its program and its arguments.")
    return words


def split_server_command(command: str) -> list[str]:
    """As `split_command`, for a peer that `run_server` will start."""
    words = split_command(command)
    if not any(PORT_MARK in word for word in words):
        raise BenchError(
            f"The peer's command must hold {PORT_MARK}, which stands for the port to listen on, "
            f"as in `llama-server --model model.gguf --port {PORT_MARK}`."
        )
    return words


def skipstone_command(subject: Subject, *options: str) -> list[str]:
    command = [sys.executable, "-m", "skipstone", "serve", "--host", _LOOPBACK, "--port", PORT_MARK]
    command += ["--quantization", subject.quantization, "--speculate", "off", *options]
    command += ["--kv-cache-dtype", subject.kv_cache_dtype]
    if subject.threads is not None:
        command += ["--threads", str(subject.threads)]
    return [*command, "--", subject.model]


@contextlib.contextmanager
def run_server(label: str, command: Sequence[str]) -> Iterator[Server]:
    """Run a server on a free port, from when it answers until the block ends."""
    with socket.socket() as probe:
        probe.bind((_LOOPBACK, 0))
        address = Address(label, _LOOPBACK, probe.getsockname()[1])
    words = [word.replace(PORT_MARK, str(address.port)) for word in command]
    launched_at = time.perf_counter()
    with run_program(label, words) as (process, log):
        while not _is_ready(address):
            if process.poll() is not None:
                raise BenchError(
                    f"{label} ended with status {process.returncode} before it answered. "
                    f"Its last output: {last_lines(log)}"
                )
            if time.perf_counter() - launched_at > _START_TIMEOUT_S:
                raise BenchError(
                    f"{label} did not answer on port {address.port} within {_START_TIMEOUT_S} s. "
                    f"Its last output: {last_lines(log)}"
                )
            time.sleep(0.01)
        yield Server(address, psutil.Process(process.pid), launched_at)


@contextlib.contextmanager
def run_program(
    label: str, words: Sequence[str]
) -> Iterator[tuple["subprocess.Popen[bytes]", IO[bytes]]]:
    """A process and its output. It and its children end with the block, however that ends."""
    # A server would ask for a key that it inherits, and the benchmarks send none.
    env = {name: value for name, value in os.environ.items() if not name.endswith("_API_KEY")}
    # A file, since a pipe that nobody drains would stall a talkative server.
    with tempfile.TemporaryFile("a+b") as log, _unwind_on_termination():
        try:
            process = subprocess.Popen(
                words,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=env,
                start_new_session=True,
            )
        except OSError as error:
            raise BenchError(
                f"Cannot run {words[0]!r} as {label}: {error.strerror}. Check its path."
            ) from error
        try:
            yield process, log
        finally:
            _stop(process)


def output_of(label: str, words: Sequence[str]) -> str:
    """Run a program to its end, which must be a good one."""
    with run_program(label, words) as (process, log):
        if status := process.wait():
            raise BenchError(
                f"{label} ended with status {status}. Its last output: {last_lines(log)}"
            )
        log.seek(0)
        return log.read().decode(errors="replace")


def last_lines(log: IO[bytes]) -> str:
    log.seek(max(0, log.seek(0, os.SEEK_END) - 2000))
    return "\n".join(log.read().decode(errors="replace").strip().splitlines()[-5:]) or "(none)"


def _is_ready(address: Address) -> bool:
    # A server answers 503 while it loads. One without /health has still shown that it is up.
    try:
        return address.fetch("/health")[0] != http.HTTPStatus.SERVICE_UNAVAILABLE
    except BenchError:
        return False


def _stop(process: "subprocess.Popen[bytes]") -> None:
    # The process leads a group of its own, so this also reaches what a wrapper script started.
    for signum in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signum)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_TIMEOUT_S)


@contextlib.contextmanager
def _unwind_on_termination() -> Iterator[None]:
    """These signals would end Python without running `finally`, and leave the servers behind."""

    def unwind(signum: int, _: object) -> NoReturn:
        raise SystemExit(128 + signum)

    with contextlib.ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for signum in (signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(signum) == signal.SIG_DFL:
                    signal.signal(signum, unwind)
                    restore.callback(signal.signal, signum, signal.SIG_DFL)
        yield
