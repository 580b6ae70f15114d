"""Untidy histories under every published template in the `trl` package."""

import random

import pytest

from tests.chat.histories import TOOLS, assert_repairs, draw_history, without_reasoning
from tests.peers.test_trl_templates import QUESTION, TOKENIZER, templates  # noqa: F401

pytestmark = pytest.mark.slow


def test_random_histories_keep_their_text_and_their_prefix(templates):  # noqa: F811
    for name, (_, chat) in templates.items():
        for seed in range(40):

            def build(messages, chat=chat, tools=TOOLS if seed % 2 else None):
                prompt = chat.prompt(messages, tools=tools)
                return TOKENIZER.decode(prompt.token_ids), prompt.warnings

            messages = draw_history(random.Random(f"{name}{seed}"))
            try:
                assert_repairs(messages, build, without_reasoning)
            except Exception as error:
                error.add_note(f"{name}, seed {seed}: {messages}")
                raise


@pytest.mark.parametrize(
    "effort", ["none", "minimal", "low", "medium", "high", "xhigh", "max", "?"]
)
def test_no_reasoning_effort_is_refused(templates, effort):  # noqa: F811
    variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    for _, chat in templates.values():
        assert chat.prompt([QUESTION], chat_template_kwargs=variables).token_ids
