"""The real `transformers chat`, which the test environment already has."""

import sysconfig
from pathlib import Path

import pytest

from tests.peers.programs import run_program

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.usefixtures("smol_135m")
@pytest.mark.parametrize(
    ("argv", "greeting"), [([MODEL], "already loaded"), ([], "is warm")], ids=["named", "on demand"]
)
def test_a_conversation_with_its_own_generation_config(launch, tmp_path, argv, greeting):
    program = Path(sysconfig.get_path("scripts")) / "transformers"
    typed = "What is the capital of France?\n!set max_new_tokens=2\nTell a story.\nn\n!exit\n"
    quiet = {"HF_HUB_DISABLE_UPDATE_CHECK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "COLUMNS": "200"}
    command = [program, "chat", MODEL, f"{launch(*argv)}/v1", "do_sample=False", "--user", "me"]
    printed = run_program(*command, input=typed, cwd=tmp_path, env=quiet)
    assert greeting in printed
    assert "Paris" in printed
    assert printed.count("reaching the token limit") == 1
    assert " completion_tokens=2 " in (tmp_path / "server.log").read_text()
