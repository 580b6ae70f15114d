"""Requests in the shapes that Codex 0.177 sends. tests/peers/test_codex.py runs Codex itself."""

import pytest

from tests.protocols.openai.test_responses import WEB, typed_events_of
from tests.protocols.openai.test_responses_tools import call
from tests.server.fakes import says
from tests.server.harness import submitted_to

PATCH = '*** Begin Patch\n*** Add File: tide.txt\n+High at "14:32"\n*** End Patch\n'
GRAMMAR = r"""start: "*** Begin Patch\n" file+ "*** End Patch" "\n"?
file: "*** Add File: " LINE ("+" LINE)+
LINE: /[^\n]+\n/
"""
SHELL = {
    "type": "function",
    "name": "exec_command",
    "description": "Run a command.",
    "strict": False,
    "parameters": {
        "type": "object",
        "properties": {"cmd": {"type": "string"}, "yield_time_ms": {"type": "number"}},
        "required": ["cmd"],
        "additionalProperties": False,
    },
}
EDIT = {
    "type": "custom",
    "name": "apply_patch",
    "description": "Edit files.",
    "format": {"type": "grammar", "syntax": "lark", "definition": GRAMMAR},
}
GOAL = {"type": "function", "name": "get_goal", "strict": False, "parameters": {"type": "object"}}
GOALS = {"type": "namespace", "name": "goals", "description": "Goals.", "tools": [GOAL]}
ALWAYS = {
    "model": "fake",
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "reasoning": {"effort": "medium", "summary": "auto"},
    "store": False,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "a-thread",
    "text": {"verbosity": "low"},
    "client_metadata": {"thread_id": "a-thread", "turn_id": "a-turn"},
}


def in_turn(*replies):
    """A script that gives the next reply for each tool result in the prompt."""

    def script(history):
        prompt, _, reply = bytes(history).rpartition(b"|")
        return says(replies[prompt.count(b"The result of ")])[len(reply)]

    return script


def message(role, *texts):
    parts = [{"type": "input_text", "text": text} for text in texts]
    return {"type": "message", "id": f"msg_{texts[0]}", "role": role, "content": parts}


@pytest.mark.parametrize("tools_in_input", [False, True])
def test_a_turn_runs_a_command_and_applies_a_patch(serve_fake, tools_in_input):
    replies = call("exec_command", cmd="ls"), call("apply_patch", input=PATCH), "Done."
    server = serve_fake(script=in_turn(*replies), max_model_len=4096)
    seen, fields = submitted_to(server.model), {"tools": [SHELL, EDIT, GOALS, WEB]}
    items = [
        message("developer", "You edit code."),
        message("developer", "Skills", "Permissions"),
        message("user", "Environment"),
        message("user", "Note the tide."),
    ]
    if tools_in_input:  # As for OpenAI's newer models.
        own = {"type": "namespace", "name": "functions", "description": "", "tools": [SHELL, EDIT]}
        items.insert(0, {"type": "additional_tools", "role": "developer", "tools": [own, GOALS]})
        fields = {}
    outputs = []
    for _ in replies:
        *events, last = typed_events_of(server, input=items, **ALWAYS, **fields)
        assert last["type"] == "response.completed"
        assert ["web_search" in each for each in last["response"].get("warnings", ())] == (
            [] if tools_in_input else [True]
        )
        (item,) = [e["item"] for e in events if e["type"] == "response.output_item.done"]
        outputs.append(item)
        result = {"type": f"{item['type']}_output", "call_id": item.get("call_id"), "output": "0"}
        items += [item, result]
    command, patch, answer = outputs
    assert (command["name"], command["arguments"]) == ("exec_command", '{"cmd": "ls"}')
    assert (patch["name"], patch["input"]) == ("apply_patch", PATCH)
    assert answer["content"][0]["text"] == "Done."
    first, _, third = (bytes(request.prompt) for request in seen)
    assert third.startswith(first + replies[0].encode())
