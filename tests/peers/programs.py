"""Running a peer's program to its end."""

import os
import subprocess


def run_program(*argv, env=(), **options):
    """Its standard output. It must succeed. `env` adds to this process's variables."""
    command, env = list(map(str, argv)), os.environ | dict(env)
    done = subprocess.run(command, env=env, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-8000:]
    return done.stdout
