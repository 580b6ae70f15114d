"""Agent frameworks, unedited, in tool loops on a real model."""

from pathlib import Path

import pytest

from tests.peers.programs import run_program

pytestmark = pytest.mark.slow

AGENTS = (
    "openai-agents==0.28.0",
    "pydantic-ai-slim[openai,anthropic]==2.82.0",
    "instructor==1.18.0",
)
# Without these, LiteLLM downloads its tables of prices and of Anthropic's headers.
OFFLINE = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True"}


@pytest.mark.parametrize("framework", ["openai_agents", "pydantic_ai", "instructor", "litellm"])
def test_a_framework_finishes_a_tool_loop_streamed_and_not(peer_env, launch, framework):
    if framework == "litellm":
        python = peer_env("litellm", "litellm==1.114.2") / "python"
    else:
        python = peer_env("agents", *AGENTS) / "python"
    url = launch("HuggingFaceTB/SmolLM2-360M-Instruct", "--served-model-name", "*")
    programs = Path(__file__).with_name("agent_programs.py")
    assert run_program(python, programs, framework, url, env=OFFLINE).endswith("passed\n")
