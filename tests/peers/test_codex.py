"""Codex, from its own npm package, against the server.

Both run in a network namespace that has only loopback, and Codex gets an empty home and no
variable but HOME, so it can neither call out nor find anybody's account.
"""

import json
import os
import shutil
import subprocess
import sys

import pytest
from filelock import FileLock

from tests.peers.programs import run_program

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

PACKAGE = "@openai/codex@0.177.3"


@pytest.fixture(scope="module")
def isolated():
    """The start of a command that runs in a new network namespace."""
    if not all(map(shutil.which, ("unshare", "ip", "npm"))):
        pytest.skip("It needs unshare, ip and npm.")
    command = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    if subprocess.run([*command, "true"]).returncode:
        pytest.skip("This user may not make a network namespace.")
    return command


@pytest.fixture
def turn(isolated, peers_root, pytestconfig, tmp_path):
    """`turn(model)` gives the items that Codex completed, by their types, and its usage."""
    folder = peers_root / "codex"
    with FileLock(peers_root / "codex.lock"):
        run_program("npm", "install", "--no-audit", "--ignore-scripts", "--prefix", folder, PACKAGE)
    (codex,) = folder.glob("node_modules/@openai/codex-*/vendor/*/bin/codex")

    def run(model):
        program = [sys.executable, "-m", "tests.peers.codex_turn", codex, tmp_path, model]
        printed = run_program(*isolated, *program, cwd=pytestconfig.rootpath)
        *events, last = map(json.loads, printed.splitlines())
        assert last["type"] == "turn.completed"
        items = [event["item"] for event in events if event["type"] == "item.completed"]
        assert "error" not in [item["type"] for item in items], items
        return {item["type"]: item for item in items}, last["usage"]

    return run


def test_codex_completes_a_turn_on_a_real_model(turn, smol_135m):
    items, usage = turn(smol_135m)
    assert items["agent_message"]["text"]
    assert usage["input_tokens"] > 1000


def test_codex_runs_the_model_s_command_and_applies_its_patch(turn, tmp_path):
    items, usage = turn("scripted")
    assert items["command_execution"]["aggregated_output"].endswith("42\n")
    assert (tmp_path / "project/tide.txt").read_text() == 'High at "14:32"\n'
    assert items["agent_message"]["text"] == "Noted."
    assert usage["cached_input_tokens"] > 0.6 * usage["input_tokens"]  # Two requests of three.
