from pathlib import Path

import pytest

from tests.peers.test_guidance_in_process import python  # noqa: F401

pytestmark = pytest.mark.slow


def test_guidance_s_vllm_client_runs_programs(python, launch, smol_135m):  # noqa: F811
    url = launch(smol_135m, "--threads", 1, "--served-model-name", "smol")
    assert python(Path(__file__).with_name("guidance_client.py"), url, "smol").endswith("passed\n")
