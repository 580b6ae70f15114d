"""Running programs as their users do."""

import os
import re
import subprocess
from contextlib import contextmanager


def run_program(*argv, env=(), **options):
    """Its standard output. It must succeed. `env` adds to this process's variables."""
    command, env = list(map(str, argv)), os.environ | dict(env)
    done = subprocess.run(command, env=env, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-8000:]
    return done.stdout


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
