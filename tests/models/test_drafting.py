"""Speculation and training on the families whose layers differ most from Llama's."""

import logging

import numpy as np
import pytest

from skipstone import LLM
from tests.models.catalog import FAMILIES, SIZES
from tests.train.runs import questions, run, write_prompts

pytestmark = pytest.mark.slow
every_family = pytest.mark.parametrize("name", ["gemma4", "gemma4_moe", "gpt_oss"])


def answers(model, speculate):
    with LLM(model, speculate=str(speculate), threads=1, progress=False) as llm:
        chats = [[{"role": "user", "content": text}] for text in questions(4, seed=1)]
        return [llm.chat(c, max_tokens=48, temperature=0, logprobs=2).choices for c in chats]


@every_family
def test_drafters_of_every_kind_change_no_answer(name, family_model, tmp_path, caplog):
    model, head = family_model(name), tmp_path / "head"
    run(model, head, write_prompts(tmp_path / "prompts.jsonl", 30))
    expected = answers(model, "off")
    for drafter in ("auto", model, head):
        assert answers(model, drafter) == expected
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]


@every_family
def test_each_layers_states_can_be_exported_alone(name, family_model):
    prompt = list(range(3, 103))
    with LLM(family_model(name), threads=1, progress=False) as llm:
        layers = range((SIZES | FAMILIES[name].settings)["num_hidden_layers"] + 1)
        together = llm.hidden_states(prompt, layers)
        for layer in layers:
            assert np.array_equal(llm.hidden_states(prompt, [layer])[:, 0], together[:, layer])
