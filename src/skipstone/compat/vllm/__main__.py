"""Runs Python with `vllm` standing for this package, in its child processes too."""

import os
import sys
from pathlib import Path
from typing import NoReturn

_USAGE = """\
usage: python -m skipstone.compat.vllm (SCRIPT | -m MODULE | -c CODE) [ARGUMENT ...]

Runs a Python program in which `import vllm` gives Skipstone."""


def main(argv: list[str]) -> NoReturn:
    if argv[:1] in ([], ["-h"], ["--help"]):
        print(_USAGE, file=sys.stdout if argv else sys.stderr)
        sys.exit(0 if argv else 2)
    paths = [str(Path(__file__).with_name("_path")), os.environ.get("PYTHONPATH")]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    # A fresh interpreter, so that the program's argv, tracebacks and exit status are its own.
    os.execve(sys.executable, [sys.executable, *argv], env)


if __name__ == "__main__":
    main(sys.argv[1:])
