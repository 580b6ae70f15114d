"""Other projects' clients, each in an environment of its own, because their pins clash."""

import os
import subprocess
import sys
import venv
from contextlib import ExitStack
from pathlib import Path

import pytest
from filelock import FileLock

from tests.peers.programs import run_server


@pytest.fixture(scope="session")
def peers_root(pytestconfig):
    root = Path(os.environ.get("SKIPSTONE_PEERS_DIR") or pytestconfig.rootpath / "build/peers")
    root.mkdir(parents=True, exist_ok=True)
    return root.absolute()


@pytest.fixture(scope="session")
def peer_env(peers_root):
    """`peer_env(name, *requirements, torch=False)` gives the `bin` folder of that environment.

    It is built on first use and kept, under build/peers or SKIPSTONE_PEERS_DIR.
    """

    def build(name, *requirements, torch=False):
        folder = peers_root / name
        # torch goes first and alone, or another package would choose its version.
        rounds = [("torch==2.13.0",), requirements] if torch else [requirements]
        stamp, wanted = folder / "installed.txt", repr(rounds)
        with FileLock(peers_root / f"{name}.lock"):
            if not (stamp.exists() and stamp.read_text() == wanted):
                if not (folder / "bin/pip").exists():
                    venv.create(folder, with_pip=True)
                for packages in rounds:
                    pip = [folder / "bin/python", "-m", "pip", "install", "--quiet", "--no-compile"]
                    subprocess.run([*pip, *packages], check=True)
                if torch:
                    # Their wheels may be for a GPU build of torch, and then transformers fails as
                    # it imports them. No test has pictures or sound.
                    remove = ["uninstall", "--quiet", "--yes", "torchvision", "torchaudio"]
                    subprocess.run([folder / "bin/python", "-m", "pip", *remove], check=True)
                stamp.write_text(wanted)
        return folder / "bin"

    return build


@pytest.fixture(scope="session")
def speculators(peer_env):
    """The `bin` folder of speculators' environment."""
    return peer_env("speculators", "speculators==0.9.0", "torch==2.13.0", torch=True)


@pytest.fixture
def launch(tmp_path):
    """`launch(model, *flags)` runs the real `skipstone serve`, and gives its URL, less `/v1`."""
    serve, log = [sys.executable, "-m", "skipstone", "serve"], tmp_path / "server.log"
    with ExitStack() as stack:
        yield lambda *argv: stack.enter_context(run_server(*serve, *argv, log=log))
