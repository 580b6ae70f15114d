"""`codex_turn CODEX HOME MODEL`: serve a model, run one turn of Codex, and print its events.

Start it in a new network namespace. MODEL is a path, or "scripted" for the fake back end.
"""

import json
import socket
import subprocess
import sys
from pathlib import Path

from skipstone.loaded import load_model
from tests.protocols.openai.test_responses_codex import PATCH, in_turn
from tests.protocols.openai.test_responses_tools import call
from tests.server.fakes import fake_model
from tests.server.harness import serving

CONFIG = """\
model = "local"
model_provider = "skipstone"
model_catalog_json = "models.json"
web_search = "disabled"

[model_providers.skipstone]
name = "Skipstone"
base_url = "http://127.0.0.1:{port}/v1"

[agents]
enabled = false

[features]
goals = false

[analytics]
enabled = false
"""
REPLIES = (
    call("exec_command", cmd="echo $((6 * 7))"),
    call("apply_patch", input=PATCH),
    "Noted.",
)


def catalog(model):
    """Codex offers `apply_patch` only to a model that its catalog describes."""
    entry = {
        "slug": "local",
        "display_name": "local",
        "base_instructions": "You are a coding agent. Use the tools to read and edit files.",
        "context_window": model.max_model_len,
        "apply_patch_tool_type": "freeform",
        "shell_type": "unified_exec",
        "truncation_policy": {"mode": "tokens", "limit": 2000},
        "input_modalities": ["text"],
        "supported_reasoning_levels": [],
        "experimental_supported_tools": [],
        "support_verbosity": False,
        "supported_in_api": True,
        "visibility": "list",
        "priority": 1,
    }
    return {"models": [entry]}


def main(codex, home, source):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "Codex could reach a network"
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    if source == "scripted":
        model, _ = fake_model(script=in_turn(*REPLIES), max_model_len=32768)
        task = "Note the tide."
    else:
        model, task = load_model(source), "What is the capital of France?"
    model.name = "local"
    settings, project = Path(home, ".codex"), Path(home, "project")
    settings.mkdir()
    project.mkdir()
    with serving(model) as server:
        config = CONFIG.format(port=server.address[1])
        (settings / "config.toml").write_text(config)
        (settings / "models.json").write_text(json.dumps(catalog(model)))
        flags = ["--json", "--skip-git-repo-check", "--sandbox", "workspace-write"]
        options = {"env": {"HOME": home}, "cwd": project, "stdin": subprocess.DEVNULL}
        subprocess.run([codex, "exec", *flags, task], check=True, timeout=600, **options)


if __name__ == "__main__":
    main(*sys.argv[1:])
