"""Running programs as their users do."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager

from filelock import FileLock


def run_program(*argv, env=(), **options):
    """Its standard output. It must succeed. `env` adds to this process's variables."""
    command, env = list(map(str, argv)), os.environ | dict(env)
    done = subprocess.run(command, env=env, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-8000:]
    return done.stdout


def package_files(peers_root, name, version):
    """The folder of a package that is only read, so none of its dependencies is installed."""
    folder = peers_root / f"{name}-files"
    with FileLock(peers_root / f"{name}-files.lock"):
        if not (folder / name).exists():
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
            subprocess.run([*pip, "--target", folder, f"{name}=={version}"], check=True)
    return folder / name


@contextmanager
def run_server(*argv, log, **options):
    """Yield the URL of a `skipstone serve` command, less `/v1`. It must stop cleanly afterwards."""
    command, pipes = [*map(str, argv), "--port", "0"], {"stdout": subprocess.PIPE, "text": True}
    with log.open("a") as err, subprocess.Popen(command, stderr=err, **pipes, **options) as process:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+", process.stdout.readline())
            assert url, log.read_text()
            yield url[0]
        finally:
            process.terminate()
    assert process.returncode == 0, log.read_text()
