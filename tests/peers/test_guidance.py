"""guidance itself, and the old llguidance that it pins."""

import os
import sys
from functools import partial
from pathlib import Path

import pytest

from tests.peers.programs import run_program

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def python(peer_env, pytestconfig):
    """Runs Python with guidance's packages ahead of this environment's."""
    folder = peer_env("guidance", "guidance==0.3.1").parent
    (packages,) = folder.glob("lib/python*/site-packages")
    paths = [str(packages), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = {"PYTHONPATH": os.pathsep.join(paths)}
    return partial(run_program, sys.executable, env=env, cwd=pytestconfig.rootpath)


def test_guidance_programs_run_in_process(python, smol_135m):
    programs = Path(__file__).with_name("guidance_programs.py")
    assert python(programs, smol_135m, "docs/structured-output.md").endswith("passed\n")


def test_its_vllm_client_runs_programs_over_http(python, launch, smol_135m):
    url = launch(smol_135m, "--threads", 1, "--served-model-name", "smol")
    assert python(Path(__file__).with_name("guidance_client.py"), url, "smol").endswith("passed\n")


def test_constraints_work_on_the_llguidance_that_guidance_pins(python):
    version = "from importlib.metadata import version; print(version('llguidance'))"
    assert python("-c", version) == "1.5.0\n"
    python("-m", "pytest", "-q", "tests/grammar", "--ignore", "tests/grammar/test_guide.py")
