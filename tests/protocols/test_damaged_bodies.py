"""Bodies in which any one value has the wrong type, for Anthropic's protocol and Ollama's."""

import copy
import json
from contextlib import closing, suppress

import pytest

from skipstone.errors import RequestError
from skipstone.protocols.anthropic.messages import MessagesBody
from skipstone.protocols.body import parse_body
from skipstone.protocols.ollama.bodies import GenerateBody, OllamaChatBody
from tests.protocols.anthropic.client import GET_TIDE, assistant, text, tool_result, tool_use
from tests.server.fakes import fake_model
from tests.server.harness import user

WRONG = (None, 7, "", [[]], {"type": []})
DOCUMENT = {"type": "document", "title": "A", "source": {"type": "content", "content": [text("b")]}}
ADDITION = {"type": "tool_addition", "tool": {"definition": {"name": "a", "input_examples": [{}]}}}
MESSAGES = {
    "system": [text("a")],
    "messages": [
        *user([DOCUMENT]),
        *assistant(
            [{"type": "thinking", "thinking": "", "signature": "text:"}, tool_use("a", "b")]
        ),
        *user([tool_result("a", [text("b")], is_error=True)]),
        {"role": "system", "content": [ADDITION], "output_config": {"effort": "low"}},
    ],
    "tools": [GET_TIDE],
    "tool_choice": {"type": "none", "name": "a"},
    "thinking": {"type": "enabled", "budget_tokens": 9},
    "max_tokens": 1,
}
CALL = {"id": "a", "function": {"name": "b", "arguments": {"c": "d"}}}
CHAT = {
    "messages": [
        {"role": "user", "content": "a", "images": ["AAAA"]},
        {"role": "thinking", "content": "a"},
        {"role": "assistant", "content": "a", "thinking": "a", "tool_calls": [CALL]},
        {"role": "tool", "content": "a", "tool_name": "b", "tool_call_id": "a"},
    ],
    "options": {"stop": ["a"], "mirostat": 0, "num_ctx": 9},
    "think": True,
}
GENERATE = {"prompt": "a", "system": "a", "images": ["AAAA"], "context": [1], "keep_alive": "5m"}


def damaged(value):
    """Each copy of `value` that has one of its members, at any depth, replaced."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            for member in (*WRONG, *damaged(value[key])):
                changed = copy.copy(value)
                changed[key] = member
                yield changed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "body"), [(MessagesBody, MESSAGES), (OllamaChatBody, CHAT), (GenerateBody, GENERATE)]
)
def test_a_wrong_type_is_repaired_or_refused_and_never_crashes(kind, body):
    with closing(fake_model(max_model_len=2048)[0]) as model:
        assert parse_body(json.dumps(body).encode(), kind).prepare(model).prompts
        for changed in damaged(body):
            with suppress(RequestError):
                parse_body(json.dumps(changed).encode(), kind).prepare(model)
